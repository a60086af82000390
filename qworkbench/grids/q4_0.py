"""GGUF's Q4_0. A block of 32 weights is a float16 scale and 16 bytes of codes."""

from torch import Tensor

from qworkbench.grids import GRIDS
from qworkbench.grids.common.gguf import GgufIntegers, as_halves, folded, unfolded
from qworkbench.grids.common.qparams import QParams, QuantizedWeight
from qworkbench.grids.common.scheme import Scheme


@GRIDS.add
class Q40(GgufIntegers):
    name = "q4_0"
    summary = "GGUF's 4-bit integers"
    bits = 4
    gguf = (2, 2)

    def to_blocks(self, codes: Tensor, qparams: QParams) -> list[Tensor]:
        return [qparams.scales, folded(codes, 4, 32)]

    def from_blocks(self, blocks: Tensor, scheme: Scheme) -> QuantizedWeight:
        return QuantizedWeight(unfolded(blocks[:, 2:], 4, 32), QParams(scheme, as_halves(blocks[:, :2])))
