"""AWQ (Lin et al., 2023): weights that meet large activations matter most, so round those more finely.

X Wᵀ = (X / t)(W t)ᵀ for any positive t, one for each input channel. A column that is scaled up is
rounded with the same step as its neighbours, so once t is divided out again its error is smaller. The
division costs nothing, since it is folded into whatever produces X.

Candidates are judged by the layers' own output error, tr(E H Eᵀ), which takes no forward pass.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from qworkbench.quant.grid import Grid, min_max_grid
from qworkbench.recipe import Scheme

EXPONENTS = [step / 20 for step in range(20)]
CLIP_RATIOS = [1 - step / 20 for step in range(10)]


def search_scales(
    layers: Sequence[tuple[Tensor, Scheme]],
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

    def loss(t: Tensor) -> float:
        errors = (min_max_grid(W * t, scheme, dtype).errors(W * t).flatten(1) / t for W, scheme in layers)
        return sum(float(((E @ H) * E).sum()) for E in errors)

    activations = share(activations)
    weights = share(torch.cat([_relative_sizes(W, scheme) for W, scheme in layers]).mean(0))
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


def clipped_grid(W: Tensor, H: Tensor, grid: Grid, clippable: Tensor) -> Grid:
    """Shrink each group's range to where its share of the output is least wrong. clippable: (outputs,)."""
    groups = grid.scales.shape[1]
    size = W.shape[1] // groups
    blocks = H.view(groups, size, groups, size).diagonal(dim1=0, dim2=2).permute(2, 0, 1).contiguous()
    best, least = grid.sizes, torch.full_like(grid.sizes, torch.inf)
    for ratio in CLIP_RATIOS:
        candidate = grid.resized(torch.where(clippable[:, None], grid.sizes * ratio, grid.sizes))
        E = candidate.errors(W).transpose(0, 1)
        loss = ((E @ blocks) * E).sum(-1).T
        best, least = torch.where(loss < least, candidate.sizes, best), torch.minimum(loss, least)
    return grid.resized(best)


def clamped(W: Tensor, grid: Grid) -> Tensor:
    """The weights, cut off half a step beyond the ends of their grid."""
    lowest, highest = grid.levels.ends(grid.zero_codes[..., None])
    steps = grid.grouped(W) / grid.sizes[..., None]
    slack = grid.levels.spacing(steps) / 2
    return (steps.clamp(lowest - slack, highest + slack) * grid.sizes[..., None]).flatten(1)
