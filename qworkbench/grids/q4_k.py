"""GGUF's Q4_K and Q5_K: weight = d × scale × code − dmin × offset.

A super-block of 256 weights is the float16s d and dmin, 12 bytes that hold eight 6-bit scales and eight 6-bit
offsets, and 128 bytes of codes. Q5_K is the same, with the codes' fifth bits before their other four.
"""

import torch
from torch import Tensor

from qworkbench.grids import GRIDS, QParams, QuantizedWeight, Scheme
from qworkbench.grids.common.gguf import KQuant, as_halves, folded, unfolded, with_offsets


@GRIDS.add
class Q4K(KQuant):
    name = "q4_k"
    summary = "GGUF's 4-bit integers with 6-bit scales and offsets"
    bits = 4
    offsets = True
    scale_bits, most_steps = 6, 63
    tries = 25
    gguf = (12, 15)
    fallback = "q4_0"

    def to_blocks(self, codes: Tensor, qparams: QParams) -> list[Tensor]:
        scales, offsets, d, dmin = qparams.tensors.values()
        early = [six[:, :4] | six[:, 4:] >> 4 << 6 for six in (scales, offsets)]  # with the top bits of the later four
        fifths = [folded(codes >> 4, 1, 256)] if self.bits == 5 else []
        return [d, dmin, *early, scales[:, 4:] & 15 | offsets[:, 4:] << 4, *fifths, folded(codes & 15, 4, 64)]

    def from_blocks(self, blocks: Tensor, scheme: Scheme) -> QuantizedWeight:
        halves, first, second, shared, fifths, nibbles = blocks.split([4, 4, 4, 4, 32 * (self.bits - 4), 128], 1)
        d, dmin = as_halves(halves).split(1, 1)
        scales = torch.cat([first & 63, shared & 15 | first >> 6 << 4], 1).to(torch.int8)
        offsets = torch.cat([second & 63, shared >> 4 | second >> 6 << 4], 1).to(torch.int8)
        codes = unfolded(nibbles, 4, 64) | (unfolded(fifths, 1, 256) << 4 if self.bits == 5 else 0)
        return with_offsets(codes, QParams(scheme, scales, offsets, super_scales=d, super_zeros=dmin))


@GRIDS.add
class Q5K(Q4K):
    name = "q5_k"
    summary = "GGUF's 5-bit integers with 6-bit scales and offsets"
    bits = 5
    span = (1.12, 0.93)  # with so many levels, 6-bit scales are coarse, and need more room to fit well
    gguf = (13, 17)
    fallback = "q5_0"
