"""HQQ (Badri and Shaji, 2023): fit each group's zero point to the weights, with no calibration.

The scale stays at min-max. The zero point z, which need not be a whole code, is fitted to an ℓp loss
with p < 1: one that would rather have a few large errors than many small ones. Each round sets the large
errors aside, and moves z to the mean of what is left.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from qworkbench.grids.options import GridOptions
from qworkbench.grids.qparams import QParams


def fit_zeros(
    W: Tensor, grid: QParams, low: Tensor, options: GridOptions, share: Callable[[Tensor], Tensor]
) -> QParams:
    """`low` is where each group's range starts. `share` averages over rows that must have one zero point."""
    groups, scale = grid.grouped(W), grid.sizes[..., None]
    grid = replace(grid, zeros=-low / grid.sizes)
    best, least, p, beta = grid.zero_codes, torch.inf, options.hqq_norm, options.hqq_beta
    for _ in range(options.hqq_rounds):
        steps = grid.nearest_steps(W)
        errors = groups - steps * scale
        if (loss := float(errors.abs().mean())) >= least:
            break
        best, least = grid.zero_codes, loss
        set_aside = errors.sign() * (errors.abs() - errors.abs().pow(p - 1) / beta).clamp(min=0)
        grid = replace(grid, zeros=grid.zero_codes + share((steps - (groups - set_aside) / scale).mean(-1)))
        beta *= options.hqq_growth
    return replace(grid, zeros=best.to(zero_dtype(grid.scales.dtype)))


def zero_dtype(scale_dtype: torch.dtype) -> torch.dtype:
    """A zero point needs no range, but does need the fraction that bfloat16 would round away."""
    return torch.float16 if scale_dtype == torch.bfloat16 else scale_dtype
