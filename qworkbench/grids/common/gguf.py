"""What GGUF's integer grids share: float16 scales, the K grids' smaller ones, and how codes lie in a block.

Two codes share a byte, but not neighbours: the first half of a run has the low nibbles, and the second half the
high ones. Any further bits are stored apart.
"""

import math

import torch
from torch import Tensor

from qworkbench.grids.common.grid import Grid
from qworkbench.grids.common.qparams import LARGEST_HALF, LEAST_HALF, QParams, group_range, signed_scales, storable
from qworkbench.grids.common.scheme import Scheme


class GgufIntegers(Grid):
    group_size = 32
    scale_dtype = torch.float16

    def min_max(self, W: Tensor, scheme: Scheme, dtype: torch.dtype) -> QParams:
        low, high = group_range(W, scheme)
        if not self.offsets:
            return self.stored(scheme, signed_scales(low, high, scheme.bits), None)
        sizes = (high - low) / (2**scheme.bits - 1)
        return self.stored(scheme, sizes, (-low / sizes).nan_to_num(0))

    def resized(self, qparams: QParams, sizes: Tensor, zero_codes: Tensor | None) -> QParams:
        kept = qparams.zero_codes if self.offsets else None
        return self.stored(qparams.scheme, sizes, kept if zero_codes is None else zero_codes)

    def stored(self, scheme: Scheme, sizes: Tensor, zero_codes: Tensor | None) -> QParams:
        """The nearest that a block can hold. It holds a zero point as an offset: zero × scale."""
        scales = storable(sizes, torch.float16)
        if zero_codes is None:
            return QParams(scheme, scales)
        return QParams(scheme, scales, (zero_codes.float() * scales).clamp(-LARGEST_HALF, LARGEST_HALF).half())


class KQuant(GgufIntegers):
    """Each scale and offset is a whole number of up to `most_steps`, times a float16 that a super-block shares."""

    super_block = 256
    scale_dtype = torch.int8
    most_steps: int

    def stored(self, scheme: Scheme, sizes: Tensor, zero_codes: Tensor | None) -> QParams:
        scales, steps = self._in_steps(sizes.abs() if self.offsets else sizes, least=1)
        qparams = QParams(scheme, scales, super_scales=steps)
        if zero_codes is None:
            return qparams
        zeros, zero_steps = self._in_steps((zero_codes * qparams.sizes).clamp(0, LARGEST_HALF), least=0)
        return QParams(scheme, scales, zeros, super_scales=steps, super_zeros=zero_steps)

    def _in_steps(self, numbers: Tensor, least: int) -> tuple[Tensor, Tensor]:
        blocks = numbers.unflatten(1, (-1, math.gcd(self.super_block // self.group_size, numbers.shape[1])))
        step = (blocks.abs().amax(-1, keepdim=True) / self.most_steps).clamp(LEAST_HALF, LARGEST_HALF).half()
        wholes = (blocks.abs() / step).round().clamp(least, self.most_steps)
        wholes = torch.where(blocks < 0, -wholes, wholes)
        sign = wholes.gather(-1, wholes.abs().argmax(-1, keepdim=True)).sign()  # the step takes that of the largest
        return (wholes * sign).flatten(1).to(torch.int8), (step * sign).flatten(1).half()


def as_halves(data: Tensor) -> Tensor:
    return data.clone(memory_format=torch.contiguous_format).view(torch.float16)


def folded(codes: Tensor, bits: int, run: int) -> Tensor:
    """Cut each run into as many parts as fit in a byte, and lay them one over another."""
    parts = codes.reshape(len(codes), -1, 8 // bits, run * bits // 8).unbind(2)
    return sum((part << index * bits for index, part in enumerate(parts[1:], 1)), parts[0]).flatten(1)


def unfolded(data: Tensor, bits: int, run: int) -> Tensor:
    runs = data.reshape(len(data), -1, run * bits // 8)
    return torch.stack([runs >> shift & 2**bits - 1 for shift in range(0, 8, bits)], 2).flatten(1)
