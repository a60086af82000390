"""GGUF's Q4_K: weight = d × scale × code − dmin × offset, in 4.5 bits.

A super-block of 256 weights is the float16s d and dmin, 12 bytes that hold eight 6-bit scales and eight 6-bit
offsets, and 128 bytes of codes.
"""

import torch
from torch import Tensor

from qworkbench.grids import GRIDS, QParams, QuantizedWeight, Scheme
from qworkbench.grids.common.gguf import KQuant, as_halves, folded, unfolded
from qworkbench.grids.common.qparams import LEAST_HALF


@GRIDS.add
class Q4K(KQuant):
    name = "q4_k"
    summary = "GGUF's 4-bit integers with 6-bit scales and offsets"
    bits = 4
    offsets = True
    scale_bits, most_steps = 6, 63
    gguf = (12, 15)
    fallback = "q4_0"

    def to_blocks(self, codes: Tensor, qparams: QParams) -> list[Tensor]:
        scales, offsets, d, dmin = qparams.tensors.values()
        early = [six[:, :4] | six[:, 4:] >> 4 << 6 for six in (scales, offsets)]  # with the top bits of the later four
        return [d, dmin, *early, scales[:, 4:] & 15 | offsets[:, 4:] << 4, folded(codes, 4, 64)]

    def from_blocks(self, blocks: Tensor, scheme: Scheme) -> QuantizedWeight:
        halves, first, second, shared, nibbles = blocks.split([4, 4, 4, 4, 128], 1)
        d, dmin = as_halves(halves).split(1, 1)
        scales = torch.cat([first & 63, shared & 15 | first >> 6 << 4], 1).to(torch.int8)
        offsets = torch.cat([second & 63, shared >> 4 | second >> 6 << 4], 1).to(torch.int8)
        # A zero point is an offset over a scale. Where that is 0, the code 0 with any other scale means the same.
        codes = unfolded(nibbles, 4, 64) * ((scales != 0) & (d != 0)).repeat_interleave(32, 1)
        d = d.masked_fill(d == 0, LEAST_HALF)
        return QuantizedWeight(codes, QParams(scheme, scales.clamp(min=1), offsets, super_scales=d, super_zeros=dmin))
