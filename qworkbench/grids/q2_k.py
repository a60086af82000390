"""GGUF's Q2_K: weight = d × scale × code − dmin × offset.

A super-block of 256 weights is sixteen bytes that each hold a 4-bit scale and offset, the codes, and then d and dmin.
"""

import torch
from torch import Tensor

from qworkbench.grids import GRIDS, QParams, QuantizedWeight, Scheme
from qworkbench.grids.common.gguf import KQuant, as_halves, folded, unfolded, with_offsets


@GRIDS.add
class Q2K(KQuant):
    name = "q2_k"
    summary = "GGUF's 2-bit integers with 4-bit scales and offsets"
    bits, group_size = 2, 16
    offsets = True
    scale_bits, most_steps = 4, 15
    gguf = (10, 10)
    fallback = "iq4_nl"

    def to_blocks(self, codes: Tensor, qparams: QParams) -> list[Tensor]:
        scales, offsets, d, dmin = qparams.tensors.values()
        return [scales | offsets << 4, folded(codes, 2, 128), d, dmin]

    def from_blocks(self, blocks: Tensor, scheme: Scheme) -> QuantizedWeight:
        both, pairs, d, dmin = blocks.split([16, 64, 2, 2], 1)
        scales, offsets = (both & 15).to(torch.int8), (both >> 4).to(torch.int8)
        qparams = QParams(scheme, scales, offsets, super_scales=as_halves(d), super_zeros=as_halves(dmin))
        return with_offsets(unfolded(pairs, 2, 128), qparams)
