"""GGUF's IQ3_XXS and IQ3_S: 4 weights are one of 256 or 512 points, whose entries have eight sizes."""

import torch
from torch import Tensor

from qworkbench.grids import GRIDS, QParams, QuantizedWeight, Scheme
from qworkbench.grids.common.gguf import folded, unfolded
from qworkbench.grids.common.lattice_grid import LatticeGrid, from_sign_words, sign_words


@GRIDS.add
class IQ3XXS(LatticeGrid):
    """Two points share seven sign bits, so they make one code. The indices come first, and then the words of signs."""

    name = "iq3_xxs"
    summary = "GGUF's lattice of 256 points for 4 weights, in 3.06 bits"
    bits, index_bits, even, level_unit = 3, 16, True, 1 / 4
    gguf = (18, 23)

    def to_blocks(self, codes: Tensor, qparams: QParams) -> list[Tensor]:
        d, halves, indices, signs = self.fields(codes, qparams)
        return [d, indices.to(torch.int16), sign_words(halves, signs)]

    def from_blocks(self, blocks: Tensor, scheme: Scheme) -> QuantizedWeight:
        d, indices, words = blocks.split([2, 64, 32], 1)
        halves, signs = from_sign_words(words)
        return self.from_fields(scheme, d, halves, indices[:, ::2] | indices[:, 1::2].int() << 8, signs)


@GRIDS.add
class IQ3S(LatticeGrid):
    """The indices' low bytes, their top bits, the signs, and the scales."""

    name = "iq3_s"
    summary = "GGUF's lattice of 512 points for 4 weights, in 3.44 bits"
    bits, index_bits, even, level_unit = 3, 9, False, 1
    dim = 4
    gguf = (21, 26)

    def to_blocks(self, codes: Tensor, qparams: QParams) -> list[Tensor]:
        d, halves, indices, signs = self.fields(codes, qparams)
        tops = folded((indices >> 8).to(torch.uint8), 1, 8)
        return [d, indices.to(torch.uint8), tops, folded(signs, 4, 2), folded(halves, 4, 2)]

    def from_blocks(self, blocks: Tensor, scheme: Scheme) -> QuantizedWeight:
        d, low, tops, signs, nibbles = blocks.split([2, 64, 8, 32, 4], 1)
        indices = low | unfolded(tops, 1, 8).int() << 8
        return self.from_fields(scheme, d, unfolded(nibbles, 4, 2), indices, unfolded(signs, 4, 2))
