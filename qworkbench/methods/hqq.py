"""HQQ (Badri and Shaji, 2023): fit each group's zero point to the weights, with no calibration.

The scale stays at min-max. The zero point z, which need not be a whole code, is fitted to an ℓp loss
with p < 1: one that would rather have a few large errors than many small ones. Each round sets the large
errors aside, and moves z to the mean of what is left.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qworkbench.grids import QParams
from qworkbench.grids.common.options import GridOptions
from qworkbench.methods.common.method import METHODS, Method, RangeMethod, TuningMethod
from qworkbench.methods.common.ranges import zero_dtype


def fit_zeros(
    W: Tensor, qparams: QParams, low: Tensor, options: GridOptions, share: Callable[[Tensor], Tensor]
) -> QParams:
    """`low` is where each group's range starts. `share` averages over rows that must have one zero point."""
    groups, scale = qparams.grouped(W), qparams.sizes[..., None]
    qparams = replace(qparams, zeros=-low / qparams.sizes)
    best, least, p, beta = qparams.zero_codes, torch.inf, options.hqq_norm, options.hqq_beta
    for _ in range(options.hqq_rounds):
        steps = qparams.nearest_steps(W)
        errors = groups - steps * scale
        if (loss := float(errors.abs().mean())) >= least:
            break
        best, least = qparams.zero_codes, loss
        set_aside = errors.sign() * (errors.abs() - errors.abs().pow(p - 1) / beta).clamp(min=0)
        qparams = replace(qparams, zeros=qparams.zero_codes + share((steps - (groups - set_aside) / scale).mean(-1)))
        beta *= options.hqq_growth
    return replace(qparams, zeros=best.to(zero_dtype(qparams.scales.dtype)))


@METHODS.add
@dataclass(frozen=True)
class HQQ(RangeMethod):
    """Its zero points come with the plain grid, since the stack then asks `Fit` for them."""

    name = "hqq"
    summary = "Fit a fractional zero point to each group, from the weights alone"
    paper = "Badri and Shaji, 2023"
    calibrated = False
    fits_zeros = groups_down = True

    @classmethod
    def clash(cls, other: type[Method]) -> str | None:
        return "its zero points would be thrown away" if issubclass(other, TuningMethod) else None
