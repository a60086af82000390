"""What GGUF's grids share: float16 scales, the K grids' smaller ones, and how codes lie in a block.

Two codes share a byte, but not neighbours: the first half of a run has the low nibbles, and the second half the
high ones. Any further bits are stored apart.
"""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from qworkbench.core.errors import SettingError
from qworkbench.grids.common.grid import Grid
from qworkbench.grids.common.qparams import LARGEST_HALF, LEAST_HALF, QParams, QuantizedWeight, group_range
from qworkbench.grids.common.scheme import Scheme

# By bits. The more levels there are, the less it pays to clip, and a wider scale may happen to fit the weights better.
SPANS = {2: (1.05, 0.6), 3: (1.15, 0.7), 4: (1.1, 0.86), 5: (1.08, 0.93), 6: (1.1, 0.96), 7: (1.08, 1), 8: (1.06, 1)}


class GgufGrid(Grid):
    """weight = scale × level − offset. A scale is stored as a number of steps, which are 1 unless it is a `KQuant`."""

    bits: int
    group_size: int = 32
    scale_dtype = torch.float16
    fitted_in_turn = True
    tries, finalists = 16, 4  # how many scales a search starts from, and how many of them the solver runs on

    def min_max(self, W: Tensor, scheme: Scheme, dtype: torch.dtype) -> QParams:
        low, high = group_range(W, scheme)
        if self.offsets:
            return self.stored(scheme, (high - low) / (2**self.bits - 1), -low)
        # The levels reach further below zero than above. A signed scale gives that side to the largest weight.
        return self.stored(scheme, torch.where(high > -low, high, low) / self.bounds[0])

    @cached_property
    def bounds(self) -> tuple[float, float]:
        """The lowest level and the highest, before any offset."""
        zero = torch.tensor(self.zero, device="cpu")
        lowest, highest = self.levels(self.bits, zero.device).bounds(zero)
        return float(lowest), float(highest)

    @property
    def zero(self) -> int:
        """The code that stands for 0, before any offset."""
        return 0 if self.offsets else 2 ** (self.bits - 1)

    def search_span(self, bits: int) -> tuple[float, float]:
        return self.span or SPANS[bits]

    def ratios(self, count: int, like: Tensor) -> Tensor:
        """(count, 1), across its span."""
        return torch.linspace(*self.search_span(self.bits), count, dtype=like.dtype, device=like.device)[:, None]

    def candidates(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Scales and offsets to try, each (tries, groups). x: (group_size, groups)."""
        low, high, (lowest, highest) = x.amin(0).clamp(max=0), x.amax(0).clamp(min=LEAST_HALF), self.bounds
        if not self.offsets:  # the largest weight may go to either end of the levels
            ratios = self.ratios(self.tries // 2, x)
            sizes = torch.where(high > -low, high, low) * torch.cat([ratios / lowest, ratios / highest])
            return sizes, torch.zeros_like(sizes)
        count = math.isqrt(self.tries)  # each end of the range moves by itself
        reaches = (high - low) / 2 * self.ratios(count, x)
        below, above = reaches.repeat(count, 1), reaches.repeat_interleave(count, 0)
        return (below + above) / highest, below - (low + high) / 2

    def scales_for(self, sizes: Tensor, steps: Tensor | float) -> Tensor:
        """The nearest that a block can hold, in `steps`. None is 0, since solvers divide by them."""
        return sizes.abs().clamp_(LEAST_HALF, LARGEST_HALF).copysign_(sizes).half()

    def zeros_for(self, offsets: Tensor, steps: Tensor | float) -> Tensor:
        """The same for offsets."""
        return offsets.clamp(-LARGEST_HALF, LARGEST_HALF).half()

    def stored(self, scheme: Scheme, sizes: Tensor, offsets: Tensor | None = None) -> QParams:
        """The nearest scales and offsets that blocks can hold."""
        return self.holding(QParams(scheme, sizes), sizes, offsets)

    def holding(self, qparams: QParams, sizes: Tensor, offsets: Tensor | None) -> QParams:
        """The same, in the steps that `qparams` has."""
        steps, zero_steps = qparams.super_steps
        zeros = self.zeros_for(offsets, zero_steps) if self.offsets and offsets is not None else None
        return replace(qparams, scales=self.scales_for(sizes, steps), zeros=zeros)

    def resized(self, qparams: QParams, sizes: Tensor, zero_codes: Tensor | None) -> QParams:
        sizes = self.holding(qparams, sizes, None).sizes
        return self.holding(qparams, sizes, sizes * (qparams.zero_codes if zero_codes is None else zero_codes))


class KQuant(GgufGrid):
    """Each scale and offset is a whole number of up to `most_steps`, times a float16 that a super-block shares."""

    super_block: int = 256
    scale_dtype = torch.int8
    most_steps: int

    def scales_for(self, sizes: Tensor, steps: Tensor | float) -> Tensor:
        wholes = (sizes / steps).round_()
        if self.offsets:
            return wholes.clamp_(1, self.most_steps).to(torch.int8)
        return wholes.abs().clamp_(1, self.most_steps).copysign_(wholes).to(torch.int8)

    def zeros_for(self, offsets: Tensor, steps: Tensor | float) -> Tensor:
        return (offsets / steps).round_().clamp_(0, self.most_steps).to(torch.int8)

    def stored(self, scheme: Scheme, sizes: Tensor, offsets: Tensor | None = None) -> QParams:
        """The largest in each super-block takes the most steps."""
        zero_steps = None if offsets is None else self._steps(offsets)
        return self.holding(QParams(scheme, sizes, None, 1.0, self._steps(sizes), zero_steps), sizes, offsets)

    def _steps(self, numbers: Tensor) -> Tensor:
        blocks = numbers.unflatten(1, (-1, math.gcd(self.super_block // self.group_size, numbers.shape[1])))
        return (blocks.abs().amax(-1) / self.most_steps).clamp(LEAST_HALF, LARGEST_HALF).half()


def with_offsets(codes: Tensor, qparams: QParams) -> QuantizedWeight:
    """From a block, whose scales may be 0. A zero point is an offset over a scale, so ours may not.

    Such a group is given the code 0, with which any scale means the same.
    """
    codes = qparams.grouped(codes).masked_fill((qparams.sizes == 0)[..., None], 0).flatten(1)
    scales: dict[str, Any] = {name: t.masked_fill(t == 0, 1) for name, t in qparams.tensors.items() if "scales" in name}
    return QuantizedWeight(codes, replace(qparams, **scales))


def in_gguf_package(grid: str) -> Any:
    """That package's class for a grid, which has its table. It is imported only now, since a host may lack it."""
    try:
        from gguf import quants
    except ImportError as error:
        cause = f"The levels of {grid!r} come from the package gguf, which is not installed."
        raise SettingError(cause, "Run `pip install gguf`, or use another grid.") from error
    return getattr(quants, grid.upper())


def as_halves(data: Tensor) -> Tensor:
    return data.clone(memory_format=torch.contiguous_format).view(torch.float16)


def folded(codes: Tensor, bits: int, run: int) -> Tensor:
    """Cut each run into as many parts as fit in a byte, and lay them one over another."""
    parts = codes.reshape(len(codes), -1, 8 // bits, run * bits // 8).unbind(2)
    return sum((part << index * bits for index, part in enumerate(parts[1:], 1)), parts[0]).flatten(1)


def unfolded(data: Tensor, bits: int, run: int) -> Tensor:
    runs = data.reshape(len(data), -1, run * bits // 8)
    return torch.stack([runs >> shift & 2**bits - 1 for shift in range(0, 8, bits)], 2).flatten(1)
