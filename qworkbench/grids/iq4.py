"""GGUF's IQ4_NL and IQ4_XS: 16 whole numbers from −127 to 113, which crowd around zero as weights do.

IQ4_NL's blocks are those of Q4_0. In IQ4_XS, 256 weights are a float16 d, eight 6-bit scales and the codes.
A scale is stored with 32 added, and in two parts: its top two bits, and its low four.
"""

from functools import cache

import torch
from torch import Tensor

from qworkbench.grids import GRIDS, QParams, QuantizedWeight, Scheme
from qworkbench.grids.common.gguf import KQuant, as_halves, folded, in_gguf_package, unfolded
from qworkbench.grids.common.levels import ByteTable
from qworkbench.grids.legacy_quants import Q40


@GRIDS.add
class IQ4NL(Q40):
    name = "iq4_nl"
    summary = "GGUF's 16 levels that crowd around zero"
    integer, dim = False, 1
    span = (1.2, 0.8)
    gguf = (20, 25)

    @property
    def table(self) -> Tensor:  # type: ignore[override]
        return self.levels(4, torch.device("cpu")).levels

    def levels(self, bits: int, device: torch.device) -> ByteTable:
        return _levels_on(device)


@GRIDS.add
class IQ4XS(KQuant, IQ4NL):
    name = "iq4_xs"
    summary = "GGUF's 16 levels that crowd around zero, with 6-bit scales"
    scale_bits, most_steps = 6, 31
    gguf = (23, 30)
    fallback = "iq4_nl"

    def to_blocks(self, codes: Tensor, qparams: QParams) -> list[Tensor]:
        scales, d = qparams.tensors.values()
        raised = (scales + 32).to(torch.uint8)
        return [d, folded(raised >> 4, 2, 4), folded(raised & 15, 4, 2), folded(codes, 4, 32)]

    def from_blocks(self, blocks: Tensor, scheme: Scheme) -> QuantizedWeight:
        d, scale_tops, scale_nibbles, nibbles = blocks.split([2, 2, 4, 128], 1)
        scales = (unfolded(scale_nibbles, 4, 2) | unfolded(scale_tops, 2, 4) << 4).to(torch.int8) - 32
        return QuantizedWeight(unfolded(nibbles, 4, 32), QParams(scheme, scales, super_scales=as_halves(d)))


@cache
@torch.inference_mode(False)  # tuning takes gradients through the levels' bounds
def _levels_on(device: torch.device) -> ByteTable:
    return ByteTable(torch.tensor(in_gguf_package(IQ4NL.name).kvalues, dtype=torch.float32, device=device))
