"""Fit a grid to weights without any calibration, in each of the ways that a recipe's `grid_options` allow.

With no options, this is `min_max_grid`. Rows that share a scale each hold a copy of it, so kernels and formats
see an ordinary grid.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from qworkbench.grids.levels import Integers
from qworkbench.grids.options import GridOptions
from qworkbench.grids.qparams import QParams, group_range, min_max_grid, storable
from qworkbench.methods.hqq import fit_zeros, zero_dtype
from qworkbench.recipe import Scheme

# The search of GPTQ's authors: shrink the range in steps of 1%, and judge errors by a power a little above 2.
MSE_RATIOS = [1 - step / 100 for step in range(80)]
MSE_POWER = 2.4


@dataclass(frozen=True)
class SomeIntegers(Integers):
    """Only the codes from `least` to `top`."""

    least: int = 0

    def snap_(self, x: Tensor, zero: Tensor) -> Tensor:
        return x.add_(zero).round_().clamp_(self.least, self.top).sub_(zero)

    def bounds(self, zero: Tensor) -> tuple[Tensor, Tensor]:
        return self.least - zero, self.top - zero


@dataclass(frozen=True)
class NarrowQParams(QParams):
    """A grid that leaves its outer codes unused."""

    used: tuple[int, int] = (0, 0)

    @cached_property
    def levels(self) -> SomeIntegers:
        return SomeIntegers(self.used[1], self.used[0])


@dataclass(frozen=True)
class Fit:
    """Call it with weights to get their grid. `dtype` is that of the scales."""

    scheme: Scheme
    dtype: torch.dtype
    options: GridOptions = GridOptions()  # noqa: RUF009 (it is frozen)

    @property
    def is_plain(self) -> bool:
        return self.options == GridOptions()

    def __call__(self, W: Tensor) -> QParams:
        if self.is_plain:
            return min_max_grid(W, self.scheme, self.dtype)
        low, high = self.range(W)
        if self.options.fit == "mse":

            def loss(ratio: float) -> Tensor:
                errors = self.spanning(low * ratio, high * ratio).errors(W)
                return self.shared(errors.abs_().pow_(MSE_POWER).sum(-1), "sum")

            ratios = best_ratios(MSE_RATIOS, loss)
            low, high = low * ratios, high * ratios
        grid = self.spanning(low, high)
        if self.options.fit == "hqq":
            return fit_zeros(W, grid, low, self.options, lambda values: self.shared(values, "mean"))
        return grid

    def range(self, W: Tensor) -> tuple[Tensor, Tensor]:
        low, high = group_range(W, self.scheme)
        return self.shared(low, "amin"), self.shared(high, "amax")

    def shared(self, values: Tensor, reduce: str) -> Tensor:
        """values: (outputs, groups). Rows that share scales get one value: the "sum", "mean", "amin" or "amax"."""
        count, rows = len(values), self.options.rows
        size = -(-count // self.options.heads) if self.options.heads else count if rows == "all" else int(rows)
        if size == 1:
            return values
        parts = values.split(size)
        return torch.cat([getattr(part, reduce)(0, keepdim=True).expand_as(part) for part in parts])

    def spanning(self, low: Tensor, high: Tensor) -> QParams:
        """The grid that just reaches from `low` to `high` in each group."""
        scheme, codes = self.scheme, self.options.codes
        if scheme.symmetric and codes:
            middle, scales = 2 ** (scheme.bits - 1), storable(torch.maximum(-low, high) / codes[1], self.dtype)
            return NarrowQParams(scheme, scales, used=(middle + codes[0], middle + codes[1]))
        if scheme.symmetric:
            ends = torch.stack([low, high], -1).flatten(1)  # as if each group were its two ends alone
            return replace(min_max_grid(ends, replace(scheme, group_size=2), self.dtype), scheme=scheme)
        top = codes[1] - codes[0] if codes else 2**scheme.bits - 1
        scales = storable((high - low) / top, self.dtype)
        zeros = -low / scales.float()
        zeros = zeros.to(zero_dtype(self.dtype)) if scheme.float_zeros else zeros.round().clamp(0, top).to(torch.uint8)
        return NarrowQParams(scheme, scales, zeros, used=(0, top)) if codes else QParams(scheme, scales, zeros)

    def prepared(self, W: Tensor) -> Tensor:
        """The weights that are to be rounded. With `via`, they have been through a finer grid already."""
        if not self.options.via:
            return W
        steps = W.abs().amax(1, keepdim=True).clamp(min=1e-30) / self.options.via
        return (W / steps).round_().mul_(steps)


def best_ratios(ratios: list[float], loss: Callable[[float], Tensor]) -> Tensor:
    """For each element of the loss, the first ratio at which it is least."""
    least = loss(ratios[0])
    best = torch.full_like(least, ratios[0])
    for ratio in ratios[1:]:
        found = loss(ratio)
        best, least = torch.where(found < least, ratio, best), torch.minimum(found, least)
    return best
