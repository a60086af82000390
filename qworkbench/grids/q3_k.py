"""GGUF's Q3_K: weight = d × scale × (code − 4).

A super-block of 256 weights is the codes' top bits, their low two, sixteen 6-bit scales, and the float16 d.
A scale is stored with 32 added, and in two parts: its low four bits, and its top two.
"""

import torch
from torch import Tensor

from qworkbench.grids import GRIDS, QParams, QuantizedWeight, Scheme
from qworkbench.grids.common.gguf import KQuant, as_halves, folded, unfolded


@GRIDS.add
class Q3K(KQuant):
    name = "q3_k"
    summary = "GGUF's 3-bit integers with 6-bit scales"
    bits, group_size = 3, 16
    scale_bits, most_steps = 6, 31
    gguf = (11, 11)
    fallback = "iq4_nl"

    def to_blocks(self, codes: Tensor, qparams: QParams) -> list[Tensor]:
        scales, d = qparams.tensors.values()
        raised = (scales + 32).to(torch.uint8)
        scale_parts = folded(raised & 15, 4, 16), folded(raised >> 4, 2, 16)
        return [folded(codes >> 2, 1, 256), folded(codes & 3, 2, 128), *scale_parts, d]

    def from_blocks(self, blocks: Tensor, scheme: Scheme) -> QuantizedWeight:
        tops, pairs, scale_nibbles, scale_tops, d = blocks.split([32, 64, 8, 4, 2], 1)
        scales = (unfolded(scale_nibbles, 4, 16) | unfolded(scale_tops, 2, 16) << 4).to(torch.int8) - 32
        codes = unfolded(pairs, 2, 128) | unfolded(tops, 1, 256) << 2
        return QuantizedWeight(codes, QParams(scheme, scales, super_scales=as_halves(d)))
