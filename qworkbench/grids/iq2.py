"""GGUF's IQ2_XXS, IQ2_XS and IQ2_S: 8 weights are one of 256, 512 or 1,024 points, whose entries have three sizes."""

import torch
from torch import Tensor

from qworkbench.grids import GRIDS, QParams, QuantizedWeight, Scheme
from qworkbench.grids.common.gguf import folded, unfolded
from qworkbench.grids.common.lattice_grid import LatticeGrid, from_sign_words, sign_words


@GRIDS.add
class IQ2XXS(LatticeGrid):
    """Each group is its four indices, and then its word of signs."""

    name = "iq2_xxs"
    summary = "GGUF's lattice of 256 points for 8 weights, in 2.06 bits"
    bits, index_bits, even, level_unit = 2, 8, True, 1 / 8
    gguf = (16, 19)

    def to_blocks(self, codes: Tensor, qparams: QParams) -> list[Tensor]:
        d, halves, indices, signs = self.fields(codes, qparams)
        return [d, torch.stack([indices.to(torch.uint8).view(torch.int32), sign_words(halves, signs)], 2).flatten(1)]

    def from_blocks(self, blocks: Tensor, scheme: Scheme) -> QuantizedWeight:
        indices, words = (part.flatten(1) for part in blocks[:, 2:].unflatten(1, (-1, 8)).split(4, 2))
        halves, signs = from_sign_words(words)
        return self.from_fields(scheme, blocks[:, :2], halves, indices, signs)


@GRIDS.add
class IQ2XS(LatticeGrid):
    """The codes, of 16 bits each, and then the scales."""

    name = "iq2_xs"
    summary = "GGUF's lattice of 512 points for 8 weights, in 2.31 bits"
    bits, index_bits, even, level_unit = 2, 9, True, 1 / 8
    group_size = 16
    gguf = (17, 20)

    def to_blocks(self, codes: Tensor, qparams: QParams) -> list[Tensor]:
        d, halves, _, _ = self.fields(codes, qparams)
        return [d, codes.to(torch.int16), folded(halves, 4, 2)]

    def from_blocks(self, blocks: Tensor, scheme: Scheme) -> QuantizedWeight:
        d, pairs, nibbles = blocks.split([2, 64, 8], 1)
        low, high = pairs[:, ::2].int(), pairs[:, 1::2].int()
        return self.from_fields(scheme, d, unfolded(nibbles, 4, 2), low | (high & 1) << 8, high >> 1)


@GRIDS.add
class IQ2S(LatticeGrid):
    """The indices' low bytes, the signs, the indices' top two bits, and the scales."""

    name = "iq2_s"
    summary = "GGUF's lattice of 1,024 points for 8 weights, in 2.56 bits"
    bits, index_bits, even, level_unit = 2, 10, False, 1 / 8
    group_size = 16
    gguf = (22, 29)  # a file of these is what llama.cpp calls IQ2_M

    def to_blocks(self, codes: Tensor, qparams: QParams) -> list[Tensor]:
        d, halves, indices, signs = self.fields(codes, qparams)
        return [d, indices.to(torch.uint8), signs, folded((indices >> 8).to(torch.uint8), 2, 4), folded(halves, 4, 2)]

    def from_blocks(self, blocks: Tensor, scheme: Scheme) -> QuantizedWeight:
        d, low, signs, tops, nibbles = blocks.split([2, 32, 32, 8, 8], 1)
        return self.from_fields(scheme, d, unfolded(nibbles, 4, 2), low | unfolded(tops, 2, 4).int() << 8, signs)
