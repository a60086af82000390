"""GGUF's Q5_0. A block of 32 weights is a float16 scale, the codes' top bits, and then their other four."""

from torch import Tensor

from qworkbench.grids import GRIDS
from qworkbench.grids.common.gguf import GgufIntegers, as_halves, folded, unfolded
from qworkbench.grids.common.packing import pack, unpack
from qworkbench.grids.common.qparams import QParams, QuantizedWeight
from qworkbench.grids.common.scheme import Scheme


@GRIDS.add
class Q50(GgufIntegers):
    name = "q5_0"
    summary = "GGUF's 5-bit integers"
    bits = 5
    gguf = (6, 8)

    def to_blocks(self, codes: Tensor, qparams: QParams) -> list[Tensor]:
        return [qparams.scales, pack(codes >> 4, 1), folded(codes & 15, 4, 32)]

    def from_blocks(self, blocks: Tensor, scheme: Scheme) -> QuantizedWeight:
        d, tops, nibbles = blocks.split([2, 4, 16], 1)
        return QuantizedWeight(unfolded(nibbles, 4, 32) | unpack(tops, 1, 32) << 4, QParams(scheme, as_halves(d)))
