"""GGUF's Q4_1. A block of 32 weights is a float16 scale, a float16 that is added, and 16 bytes of codes."""

from torch import Tensor

from qworkbench.grids import GRIDS
from qworkbench.grids.common.gguf import GgufIntegers, as_halves, folded, unfolded
from qworkbench.grids.common.qparams import LEAST_HALF, QParams, QuantizedWeight
from qworkbench.grids.common.scheme import Scheme


@GRIDS.add
class Q41(GgufIntegers):
    name = "q4_1"
    summary = "GGUF's 4-bit integers with an offset"
    bits = 4
    offsets = True
    gguf = (3, 3)

    def to_blocks(self, codes: Tensor, qparams: QParams) -> list[Tensor]:
        return [qparams.scales, -qparams.tensors["zeros"], folded(codes, 4, 32)]

    def from_blocks(self, blocks: Tensor, scheme: Scheme) -> QuantizedWeight:
        d, added = as_halves(blocks[:, :2]), as_halves(blocks[:, 2:4])
        # A zero point is an offset over a scale. Where that is 0, the code 0 with any other scale means the same.
        codes = unfolded(blocks[:, 4:], 4, 32) * (d != 0)
        return QuantizedWeight(codes, QParams(scheme, d.masked_fill(d == 0, LEAST_HALF), -added))
