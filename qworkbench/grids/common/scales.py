"""Better scales than min-max: a search among ratios, and a refit once the codes are chosen."""

from collections.abc import Callable
from dataclasses import replace
from operator import itemgetter
from typing import cast

import torch
from torch import Tensor

from qworkbench.grids.common.gguf import GgufGrid
from qworkbench.grids.common.groups import Groups
from qworkbench.grids.common.qparams import QParams, QuantizedWeight
from qworkbench.hardware.devices import at_once

# The search of GPTQ's authors: shrink the range in steps of 1%, and judge errors by a power a little above 2.
MSE_RATIOS = [1 - step / 100 for step in range(80)]
MSE_POWER = 2.4
# Each row has its own system of groups² numbers, so rows are refitted only this many numbers at a time.
REFIT_ELEMENTS = 2**22


def refit_scales(W: Tensor, H: Tensor, weight: QuantizedWeight) -> QuantizedWeight:
    """Least squares on the scales, with the codes fixed. No row's loss rises.

    A row is ŵ = B s, where B (inputs, groups) holds each weight's level in its group's column.
    The best change d to the scales s solves (BᵀHB) d = BᵀH(w − ŵ).
    """
    if weight.qparams.scheme.kind.fitted_in_turn:
        return replace(weight, qparams=_refitted_in_turn(W, H, weight))
    qparams, steps = weight.qparams, weight.steps()
    gradient = (qparams.grouped((W - weight.dequantize()) @ H) * steps).sum(-1)
    count, sizes = max(1, at_once(REFIT_ELEMENTS, W.device) // steps.shape[1] ** 2), []
    for start in range(0, len(W), count):
        own = slice(start, start + count)
        sizes.append(_refitted(qparams.mapped(itemgetter(own)), _normal_matrices(steps[own], H), gradient[own]))
    return replace(weight, qparams=qparams.resized(torch.cat(sizes)))


def _refitted_in_turn(W: Tensor, H: Tensor, weight: QuantizedWeight) -> QParams:
    """One group after another, with the others held still. Each change is one that can be stored, so none is undone."""
    qparams, grid = weight.qparams, cast(GgufGrid, weight.qparams.scheme.kind)
    size, rounded = grid.group_size, weight.dequantize().T.contiguous()
    errors, fits = W.T - rounded, torch.stack([qparams.sizes.T, qparams.offsets.T])
    for g, steps in enumerate(zip(*(each.T for each in qparams.super_steps), strict=True)):
        own, (sizes, offsets) = slice(g * size, (g + 1) * size), fits[:, g, None]
        R, _ = torch.linalg.cholesky_ex(H[own, own])
        wanted = torch.cholesky_solve(H[own] @ errors, R)  # the change to these weights that would be best of all
        groups = Groups(grid, rounded[own] + wanted, steps[0], steps[1], R.diagonal()[:, None], R)
        new_sizes, new_offsets, _ = groups.improved(sizes, offsets, groups.sums(wanted[:, None]))
        errors[own] -= (rounded[own] + offsets) * (new_sizes / sizes - 1) + offsets - new_offsets
        fits[:, g] = torch.cat([new_sizes, new_offsets])
    return grid.holding(qparams, *fits.mT.contiguous())


def _refitted(qparams: QParams, BHB: Tensor, gradient: Tensor) -> Tensor:
    # A group whose steps are all zero has no best scale. A 1 on the diagonal leaves it as it is.
    diagonal = BHB.diagonal(dim1=1, dim2=2)
    diagonal.add_(diagonal == 0)
    change, _ = torch.linalg.solve_ex(BHB, gradient)
    sizes = qparams.resized(qparams.sizes + change).sizes

    # Rounding the scales for storage can undo the gain. The loss changes by dᵀ(BᵀHB)d − 2 dᵀ gradient.
    d = sizes - qparams.sizes
    gained = (d * ((BHB * d[:, None]).sum(-1) - 2 * gradient)).sum(1, keepdim=True) < 0
    return torch.where(gained, sizes, qparams.sizes)


def _normal_matrices(steps: Tensor, H: Tensor) -> Tensor:
    """BᵀHB for each row, from its levels of (rows, groups, size). It is symmetric, so half of it is worked out."""
    rows, groups, size = steps.shape
    BHB, strips = steps.new_empty(rows, groups, groups), H.unflatten(0, (groups, size))
    span = max(1, at_once(0, H.device) // steps.numel())  # of groups: one on a CPU
    for start in range(0, groups, span):
        own, end = slice(start, start + span), min(start + span, groups)
        products = (steps[:, own].transpose(0, 1) @ strips[own, :, : end * size]).unflatten(2, (end, size))
        torch.sum(products.mul_(steps[:, :end]), -1, out=BHB[:, own, :end].transpose(0, 1))
    lower = torch.ones(groups, groups, dtype=torch.bool, device=H.device).tril_()
    return torch.where(lower, BHB, BHB.mT)


def best_ratios(ratios: list[float], loss: Callable[[float], Tensor]) -> Tensor:
    """For each element of the loss, the first ratio at which it is least."""
    least = loss(ratios[0])
    best = torch.full_like(least, ratios[0])
    for ratio in ratios[1:]:
        found = loss(ratio)
        best, least = torch.where(found < least, ratio, best), torch.minimum(found, least)
    return best
