"""AWQ (Lin et al., 2023): weights that meet large activations matter most, so round those more finely.

X Wᵀ = (X / t)(W t)ᵀ for any positive t, one for each input channel. A column that is scaled up is
rounded with the same step as its neighbours, so once t is divided out again its error is smaller. The
division costs nothing, since it is folded into whatever produces X.

Candidates are judged by the layers' own output error, tr(E H Eᵀ), which takes no forward pass.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from qworkbench.grids.qparams import QParams
from qworkbench.methods.common.ranges import Fit, best_ratios
from qworkbench.recipe import Scheme

EXPONENTS = [step / 20 for step in range(20)]
CLIP_RATIOS = [1 - step / 20 for step in range(10)]


def search_scales(
    layers: Sequence[tuple[Tensor, Scheme | Fit]],
    H: Tensor,
    activations: Tensor,
    by_weights_too: bool,
    share: Callable[[Tensor], Tensor],
    dtype: torch.dtype,
) -> Tensor:
    """The best t for layers that read one input. `activations` is each channel's mean magnitude.

    It tries t = activations^α, or with `by_weights_too`, t = activations^α / weights^(1 − α).
    `share` averages over channels that must have one t, as under grouped-query attention.
    """
    fits = [(W, how if isinstance(how, Fit) else Fit(how, dtype)) for W, how in layers]

    def loss(t: Tensor) -> float:
        errors = (fit(W * t).errors(W * t).flatten(1) / t for W, fit in fits)
        return sum(float(((E @ H) * E).sum()) for E in errors)

    activations = share(activations)
    weights = share(torch.cat([_relative_sizes(W, fit.scheme) for W, fit in fits]).mean(0))
    best = torch.ones_like(activations)  # no scaling at all is a candidate too
    least = loss(best)
    for exponent in EXPONENTS:
        t = activations.pow(exponent) / (weights.pow(1 - exponent) + 1e-4 if by_weights_too else 1)
        t = t.clamp(min=1e-4)
        t = t / (t.max() * t.min()).sqrt()
        if (candidate := loss(t)) < least:  # never true of a NaN
            best, least = t, candidate
    return best


def _relative_sizes(W: Tensor, scheme: Scheme) -> Tensor:
    groups = W.abs().reshape(len(W), scheme.groups(W.shape[1]), -1)
    return (groups / groups.amax(-1, keepdim=True).clamp(min=1e-30)).flatten(1)


def clipped_grid(W: Tensor, H: Tensor, grid: QParams, clippable: Tensor) -> QParams:
    """Shrink each group's range to where its share of the output is least wrong. clippable: (outputs,)."""
    loss = _group_loss(W, H, grid.scales.shape[1])
    ratios = best_ratios(CLIP_RATIOS, lambda ratio: loss(grid.resized(grid.sizes * ratio)))
    return grid.resized(torch.where(clippable[:, None], grid.sizes * ratios, grid.sizes))


def search_clips(W: Tensor, H: Tensor, fit: Fit, clippable: Tensor, mirrored: bool) -> Tensor:
    """The same search for any way of fitting a grid. It returns ratios for `clipped`."""
    loss = _group_loss(W, H, fit.scheme.groups(W.shape[1]))

    def total(ratio: float) -> Tensor:
        return fit.shared(loss(fit(clipped(W, fit, end_ratios(W, fit, ratio, mirrored)))), "sum")

    allowed = fit.shared(clippable[:, None].float(), "amin") > 0
    return end_ratios(W, fit, torch.where(allowed, best_ratios(CLIP_RATIOS, total), 1.0), mirrored)


def end_ratios(W: Tensor, fit: Fit, ratio: Tensor | float, mirrored: bool) -> Tensor:
    """(2, outputs, groups), for the low and the high end. `mirrored` cuts both at one distance from zero."""
    sizes = torch.stack(fit.range(W)).abs().clamp(min=1e-30)
    return (ratio * (sizes.amax(0) if mirrored else sizes) / sizes).clamp(max=1)


def clipped(W: Tensor, fit: Fit, ratios: Tensor) -> Tensor:
    low, high = (torch.stack(fit.range(W)) * ratios)[..., None]
    return W.reshape(*ratios.shape[1:], -1).clamp(low, high).flatten(1)


def _group_loss(W: Tensor, H: Tensor, groups: int) -> Callable[[QParams], Tensor]:
    size = W.shape[1] // groups
    blocks = H.view(groups, size, groups, size).diagonal(dim1=0, dim2=2).permute(2, 0, 1).contiguous()

    def loss(grid: QParams) -> Tensor:
        E = grid.errors(W).transpose(0, 1)
        return ((E @ blocks) * E).sum(-1).T

    return loss


def clamped(W: Tensor, grid: QParams) -> Tensor:
    """The weights, cut off half a step beyond the ends of their grid."""
    lowest, highest = grid.levels.bounds(grid.zero_codes[..., None])
    steps = grid.grouped(W) / grid.sizes[..., None]
    slack = grid.levels.spacing(steps) / 2
    return (steps.clamp(lowest - slack, highest + slack) * grid.sizes[..., None]).flatten(1)
