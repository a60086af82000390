"""GGUF's Q8_0. A block of 32 weights is a float16 scale and 32 signed bytes."""

import torch
from torch import Tensor

from qworkbench.grids import GRIDS
from qworkbench.grids.common.gguf import GgufIntegers, as_halves
from qworkbench.grids.common.qparams import QParams, QuantizedWeight, group_reach
from qworkbench.grids.common.scheme import Scheme


@GRIDS.add
class Q80(GgufIntegers):
    name = "q8_0"
    summary = "GGUF's 8-bit integers"
    bits = 8
    gguf = (8, 7)

    def min_max(self, W: Tensor, scheme: Scheme, dtype: torch.dtype) -> QParams:
        """As llama.cpp does, it leaves −128 unused."""
        return self.stored(scheme, group_reach(W, scheme) / 127, None)

    def to_blocks(self, codes: Tensor, qparams: QParams) -> list[Tensor]:
        return [qparams.scales, codes ^ 128]

    def from_blocks(self, blocks: Tensor, scheme: Scheme) -> QuantizedWeight:
        return QuantizedWeight(blocks[:, 2:] ^ 128, QParams(scheme, as_halves(blocks[:, :2])))
