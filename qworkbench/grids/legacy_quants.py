"""GGUF's Q4_0, Q4_1, Q5_0 and Q8_0. A block of 32 weights is a float16 scale, and then its codes."""

import torch
from torch import Tensor

from qworkbench.grids import GRIDS, QParams, QuantizedWeight, Scheme
from qworkbench.grids.common.gguf import GgufIntegers, as_halves, folded, unfolded
from qworkbench.grids.common.packing import pack, unpack
from qworkbench.grids.common.qparams import LEAST_HALF, group_reach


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


@GRIDS.add
class Q41(GgufIntegers):
    """A float16 that is added to every weight follows the scale."""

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


@GRIDS.add
class Q50(GgufIntegers):
    """The codes' top bits come before their other four."""

    name = "q5_0"
    summary = "GGUF's 5-bit integers"
    bits = 5
    gguf = (6, 8)

    def to_blocks(self, codes: Tensor, qparams: QParams) -> list[Tensor]:
        return [qparams.scales, pack(codes >> 4, 1), folded(codes & 15, 4, 32)]

    def from_blocks(self, blocks: Tensor, scheme: Scheme) -> QuantizedWeight:
        d, tops, nibbles = blocks.split([2, 4, 16], 1)
        return QuantizedWeight(unfolded(nibbles, 4, 32) | unpack(tops, 1, 32) << 4, QParams(scheme, as_halves(d)))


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
