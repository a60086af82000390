"""What GGUF's IQ2 and IQ3 grids share: weight = d × scale × sign × an entry of a point, which `lattice` explains.

A super-block of 256 weights begins with the float16 d. A scale is an odd number up to 31, and is stored as its half.
"""

from functools import cache

import torch
from torch import Tensor

from qworkbench.grids.common.gguf import KQuant, as_halves, in_gguf_package
from qworkbench.grids.common.lattice import Lattice
from qworkbench.grids.common.packing import pack, unpack
from qworkbench.grids.common.qparams import LEAST_HALF, QParams, QuantizedWeight, group_reach
from qworkbench.grids.common.scheme import Scheme


class LatticeGrid(KQuant):
    index_bits: int  # for all the points of one code
    even: bool  # see `Lattice`
    level_unit: float  # the package's points are whole numbers of these

    integer, dim = False, 8
    scale_bits, most_steps = 4, 31
    span, tries, finalists = (1.22, 0.74), 5, 5
    fallback = "iq4_nl"

    @property
    def table(self) -> Tensor:  # type: ignore[override]
        """The points, without signs."""
        return self.levels(self.bits, torch.device("cpu")).vectors

    def levels(self, bits: int, device: torch.device) -> Lattice:
        return _lattice_on(self, device)

    def code_bits(self, bits: int) -> int:
        return self.index_bits + self.dim - self.even

    def min_max(self, W: Tensor, scheme: Scheme, dtype: torch.dtype) -> QParams:
        return self.stored(scheme, group_reach(W, scheme) / self.bounds[1])

    def candidates(self, x: Tensor) -> tuple[Tensor, Tensor]:
        sizes = x.abs().amax(0).clamp(min=LEAST_HALF) / self.bounds[1] * self.ratios(self.tries, x)
        return sizes, torch.zeros_like(sizes)

    def scales_for(self, sizes: Tensor, steps: Tensor | float) -> Tensor:
        return (sizes / steps / 2).floor_().clamp_(0, self.most_steps // 2).to(torch.int8) * 2 + 1

    def fields(self, codes: Tensor, qparams: QParams) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """What a block is made of: d, the scales' halves, the codes' indices, and their signs."""
        scales, d = qparams.tensors.values()
        indices, signs = codes & 2**self.index_bits - 1, codes >> self.index_bits
        return d, scales.to(torch.uint8) >> 1, indices, signs.to(torch.uint8)

    def from_fields(self, scheme: Scheme, d: Tensor, halves: Tensor, indices: Tensor, signs: Tensor) -> QuantizedWeight:
        qparams = QParams(scheme, (2 * halves + 1).to(torch.int8), super_scales=as_halves(d))
        return QuantizedWeight(indices.int() | signs.int() << self.index_bits, qparams)


def sign_words(halves: Tensor, signs: Tensor) -> Tensor:
    """In the XXS grids, a group has a word of 32 bits: the seven sign bits of each of its four codes, and its scale."""
    return (pack(signs.reshape(-1, 4), 7) | halves.reshape(-1, 1).int() << 28).view(len(halves), -1)


def from_sign_words(data: Tensor) -> tuple[Tensor, Tensor]:
    words = data.reshape(-1, 4)
    return (words[:, 3] >> 4).view(len(data), -1), unpack(words, 7, 4).reshape(len(data), -1)


@cache
@torch.inference_mode(False)  # tuning takes gradients through the levels' bounds
def _lattice_on(grid: LatticeGrid, device: torch.device) -> Lattice:
    theirs = in_gguf_package(grid.name)
    theirs.init_grid()
    points = torch.tensor(theirs.grid[0, 0], dtype=torch.float32, device="cpu").contiguous() * grid.level_unit
    return Lattice(torch.cat([-points, points]).unique().to(device), points.to(device), grid.dim, grid.even)
