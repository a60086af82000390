"""Better scales than min-max: a search before the codes are chosen, and a refit after."""

from dataclasses import replace

import torch
from torch import Tensor

from qworkbench.quant.grid import Grid, QuantizedWeight, group_range, min_max_grid, storable
from qworkbench.recipe import Scheme

CANDIDATES = 13
WIDEST = 1.1
# The fewer the levels, the more it pays to clip the largest weights and make the steps finer.
NARROWEST = {2: 0.4, 3: 0.55}
NARROWEST_OTHERWISE = 0.7


def full_range_grid(W: Tensor, scheme: Scheme, dtype: torch.dtype) -> Grid:
    """A symmetric grid has one more level below zero than above. A signed scale gives it to the largest weight."""
    if not scheme.symmetric:
        return min_max_grid(W, scheme, dtype)
    low, high = group_range(W, scheme)
    extreme = torch.where(high > -low, high, low)
    return Grid(scheme, storable(extreme / -(2 ** (scheme.bits - 1)), dtype))


def search_grid(W: Tensor, importance: Tensor, scheme: Scheme, dtype: torch.dtype) -> Grid:
    """For each group, the multiple of its scale with the least Σ importance × error². importance: (inputs,)."""
    start = full_range_grid(W, scheme, dtype)
    importance = (importance / importance.max()).view(start.scales.shape[1], -1)
    multiples = torch.linspace(WIDEST, NARROWEST.get(scheme.bits, NARROWEST_OTHERWISE), CANDIDATES).tolist()

    def loss(scales: Tensor) -> Tensor:
        rounded = replace(start, scales=scales).nearest_steps(W).mul_(scales.float()[..., None])
        return rounded.sub_(start.grouped(W)).square_().mul_(importance).sum(-1)

    best, least = start.scales, loss(start.scales)
    for multiple in multiples:
        scales = storable(start.scales.float() * multiple, dtype)
        candidate = loss(scales)
        best, least = torch.where(candidate < least, scales, best), torch.minimum(candidate, least)
    return replace(start, scales=best)


def row_losses(W: Tensor, H: Tensor, weight: QuantizedWeight) -> Tensor:
    """Each row's share of tr(E H Eᵀ)."""
    E = W - weight.dequantize()
    return ((E @ H) * E).sum(1)


def refit_scales(W: Tensor, H: Tensor, weight: QuantizedWeight) -> QuantizedWeight:
    """Least squares on the scales, with the codes fixed. No row's loss rises.

    A row is ŵ = B s, where B (inputs, groups) holds each weight's code − zero in its group's column.
    The best change d to the scales s solves (BᵀHB) d = BᵀH(w − ŵ).
    """
    grid, steps = weight.grid, weight.steps()
    rows, groups, size = steps.shape
    BHB = torch.empty(rows, groups, groups, device=W.device)
    for g in range(groups):
        end = (g + 1) * size
        products = (steps[:, g] @ H[g * size : end, :end]).view(rows, g + 1, size)
        BHB[:, g, : g + 1] = BHB[:, : g + 1, g] = products.mul_(steps[:, : g + 1]).sum(-1)
    gradient = (grid.grouped((W - weight.dequantize()) @ H) * steps).sum(-1)

    # A group whose steps are all zero has no best scale. A 1 on the diagonal leaves it as it is.
    diagonal = BHB.diagonal(dim1=1, dim2=2)
    diagonal.add_(diagonal == 0)
    change, _ = torch.linalg.solve_ex(BHB, gradient)
    scales = storable(grid.scales.float() + change, grid.scales.dtype)

    # Rounding the scales for storage can undo the gain. The loss changes by dᵀ(BᵀHB)d − 2 dᵀ gradient.
    d = scales.float() - grid.scales.float()
    gained = (d * ((BHB * d[:, None]).sum(-1) - 2 * gradient)).sum(1, keepdim=True) < 0
    return replace(weight, grid=replace(grid, scales=torch.where(gained, scales, grid.scales)))
