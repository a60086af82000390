"""Fit a grid to weights without any calibration, in each of the ways that a recipe's `grid_options` allow.

With no options, this is `min_max_qparams`. Rows that share a scale each hold a copy of it, so kernels and formats
see an ordinary grid.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from qworkbench.grids import QParams, Scheme
from qworkbench.grids.common.levels import Integers
from qworkbench.grids.common.options import ZERO_FIT, GridOptions
from qworkbench.grids.common.qparams import group_range, min_max_qparams, storable
from qworkbench.grids.common.scales import MSE_POWER, MSE_RATIOS, best_ratios


@dataclass(frozen=True)
class NarrowQParams(QParams):
    """For integers that leave their outer codes unused."""

    used: tuple[int, int] = (0, 0)

    @cached_property
    def levels(self) -> Integers:
        return Integers(self.used[1], self.used[0])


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
            return min_max_qparams(W, self.scheme, self.dtype)
        low, high = self.range(W)
        if self.options.fit == "mse":

            def loss(ratio: float) -> Tensor:
                errors = self.spanning(low * ratio, high * ratio).errors(W)
                return self.shared(errors.abs_().pow_(MSE_POWER).sum(-1), "sum")

            ratios = best_ratios(MSE_RATIOS, loss)
            low, high = low * ratios, high * ratios
        qparams = self.spanning(low, high)
        if self.options.fit == ZERO_FIT:
            from qworkbench.methods.hqq import fit_zeros  # which is a method too, and so imports this

            return fit_zeros(W, qparams, low, self.options, lambda values: self.shared(values, "mean"))
        return qparams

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
            bounds = torch.stack([low, high], -1).flatten(1)  # as if each group were its two bounds alone
            return replace(min_max_qparams(bounds, replace(scheme, group_size=2), self.dtype), scheme=scheme)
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


def zero_dtype(scale_dtype: torch.dtype) -> torch.dtype:
    """A zero point needs no range, but does need the fraction that bfloat16 would round away."""
    return torch.float16 if scale_dtype == torch.bfloat16 else scale_dtype
