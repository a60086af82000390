"""GGUF's Q4_0, Q4_1, Q5_0, Q5_1 and Q8_0. A block of 32 weights is a float16 scale, and then its codes."""

import torch
from torch import Tensor

from qworkbench.grids import GRIDS, QParams, QuantizedWeight, Scheme
from qworkbench.grids.common.gguf import GgufGrid, as_halves, folded, unfolded, with_offsets
from qworkbench.grids.common.packing import pack, unpack
from qworkbench.grids.common.qparams import group_reach


@GRIDS.add
class Q40(GgufGrid):
    name = "q4_0"
    summary = "GGUF's 4-bit integers"
    bits = 4
    gguf = (2, 2)

    def to_blocks(self, codes: Tensor, qparams: QParams) -> list[Tensor]:
        return [qparams.scales, folded(codes, 4, 32)]

    def from_blocks(self, blocks: Tensor, scheme: Scheme) -> QuantizedWeight:
        return QuantizedWeight(unfolded(blocks[:, 2:], 4, 32), QParams(scheme, as_halves(blocks[:, :2])))


@GRIDS.add
class Q41(GgufGrid):
    """A float16 that is added to every weight follows the scale."""

    name = "q4_1"
    summary = "GGUF's 4-bit integers with an offset"
    bits = 4
    offsets = True
    tries = 25
    gguf = (3, 3)

    def to_blocks(self, codes: Tensor, qparams: QParams) -> list[Tensor]:
        return [qparams.scales, -qparams.tensors["zeros"], folded(codes, 4, 32)]

    def from_blocks(self, blocks: Tensor, scheme: Scheme) -> QuantizedWeight:
        d, added = as_halves(blocks[:, :4]).split(1, 1)
        return with_offsets(unfolded(blocks[:, 4:], 4, 32), QParams(scheme, d, -added))


@GRIDS.add
class Q50(GgufGrid):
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
class Q51(GgufGrid):
    name = "q5_1"
    summary = "GGUF's 5-bit integers with an offset"
    bits = 5
    offsets = True
    tries = 25
    gguf = (7, 9)

    def to_blocks(self, codes: Tensor, qparams: QParams) -> list[Tensor]:
        return [qparams.scales, -qparams.tensors["zeros"], pack(codes >> 4, 1), folded(codes & 15, 4, 32)]

    def from_blocks(self, blocks: Tensor, scheme: Scheme) -> QuantizedWeight:
        d, added, tops, nibbles = blocks.split([2, 2, 4, 16], 1)
        codes = unfolded(nibbles, 4, 32) | unpack(tops, 1, 32) << 4
        return with_offsets(codes, QParams(scheme, as_halves(d), -as_halves(added)))


@GRIDS.add
class Q80(GgufGrid):
    name = "q8_0"
    summary = "GGUF's 8-bit integers"
    bits = 8
    gguf = (8, 7)

    def min_max(self, W: Tensor, scheme: Scheme, dtype: torch.dtype) -> QParams:
        """As llama.cpp does, it leaves −128 unused."""
        return self.stored(scheme, group_reach(W, scheme) / 127)

    def to_blocks(self, codes: Tensor, qparams: QParams) -> list[Tensor]:
        return [qparams.scales, codes ^ 128]

    def from_blocks(self, blocks: Tensor, scheme: Scheme) -> QuantizedWeight:
        return QuantizedWeight(blocks[:, 2:] ^ 128, QParams(scheme, as_halves(blocks[:, :2])))
