"""HQQ (Badri and Shaji, 2023): fit each group's zero point to the weights, with no calibration.

The scale stays at min-max. The zero point z, which need not be a whole code, is fitted to an ℓp loss
with p < 1: one that would rather have a few large errors than many small ones. Each round sets the large
errors aside, and moves z to the mean of what is left.
"""

from dataclasses import replace

import torch
from torch import Tensor

from qworkbench.quant.grid import Grid, group_range, min_max_grid
from qworkbench.recipe import Scheme

P = 0.7
BETA = 10.0
ROUNDS = 20


def hqq_grid(W: Tensor, scheme: Scheme, dtype: torch.dtype) -> Grid:
    grid = min_max_grid(W, scheme, dtype)
    groups, scale = grid.grouped(W), grid.sizes[..., None]
    grid = replace(grid, zeros=-group_range(W, scheme)[0] / grid.sizes)
    best, least = grid.zero_codes, torch.inf
    for _ in range(ROUNDS):
        steps = grid.nearest_steps(W)
        errors = groups - steps * scale
        if (loss := float(errors.abs().mean())) >= least:
            break
        best, least = grid.zero_codes, loss
        set_aside = errors.sign() * (errors.abs() - errors.abs().pow(P - 1) / BETA).clamp(min=0)
        grid = replace(grid, zeros=grid.zero_codes + (steps - (groups - set_aside) / scale).mean(-1))
    # A zero point needs no range, but does need the fraction that bfloat16 would round away.
    return replace(grid, zeros=best.to(torch.float16 if dtype == torch.bfloat16 else dtype))
