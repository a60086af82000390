"""GGUF's Q6_K: weight = d × scale × (code − 32).

A super-block of 256 weights is the codes' low four bits, their top two, sixteen signed 8-bit scales, and the float16 d.
"""

import torch
from torch import Tensor

from qworkbench.grids import GRIDS, QParams, QuantizedWeight, Scheme
from qworkbench.grids.common.gguf import KQuant, as_halves, folded, unfolded


@GRIDS.add
class Q6K(KQuant):
    name = "q6_k"
    summary = "GGUF's 6-bit integers with 8-bit scales"
    bits = 6
    group_size = 16
    most_steps = 127
    gguf = (14, 18)
    fallback = "q8_0"

    def to_blocks(self, codes: Tensor, qparams: QParams) -> list[Tensor]:
        return [folded(codes & 15, 4, 128), folded(codes >> 4, 2, 128), *qparams.tensors.values()]

    def from_blocks(self, blocks: Tensor, scheme: Scheme) -> QuantizedWeight:
        nibbles, pairs, scales, d = blocks.split([128, 64, 16, 2], 1)
        codes = unfolded(nibbles, 4, 128) | unfolded(pairs, 2, 128) << 4
        return QuantizedWeight(codes, QParams(scheme, scales.view(torch.int8), super_scales=as_halves(d)))
