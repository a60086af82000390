"""Better scales than min-max: a search among ratios, and a refit once the codes are chosen."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from qworkbench.grids.common.qparams import (
    QuantizedWeight,
)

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
    groups = weight.qparams.scales.shape[1]
    parts = W.split(max(1, REFIT_ELEMENTS // groups**2))
    weights = weight.split([len(part) for part in parts])
    sizes = torch.cat([_refitted(part, H, own) for part, own in zip(parts, weights, strict=True)])
    refitted = replace(weight, qparams=weight.qparams.resized(sizes))
    if not weight.qparams.scheme.kind.offsets:
        return refitted
    # Storing the new offsets has moved the zero points a little, which the fit did not know of.
    before, after = (((E := W - each.dequantize()) @ H * E).sum(1, keepdim=True) for each in (weight, refitted))
    return replace(
        weight, qparams=refitted.qparams.mapped(lambda new, old: new.where(after < before, old), weight.qparams)
    )


def _refitted(W: Tensor, H: Tensor, weight: QuantizedWeight) -> Tensor:
    qparams, steps = weight.qparams, weight.steps()
    rows, groups, size = steps.shape
    BHB = W.new_empty(rows, groups, groups)
    for g in range(groups):
        end = (g + 1) * size
        products = (steps[:, g] @ H[g * size : end, :end]).view(rows, g + 1, size)
        BHB[:, g, : g + 1] = BHB[:, : g + 1, g] = products.mul_(steps[:, : g + 1]).sum(-1)
    gradient = (qparams.grouped((W - weight.dequantize()) @ H) * steps).sum(-1)

    # A group whose steps are all zero has no best scale. A 1 on the diagonal leaves it as it is.
    diagonal = BHB.diagonal(dim1=1, dim2=2)
    diagonal.add_(diagonal == 0)
    change, _ = torch.linalg.solve_ex(BHB, gradient)
    sizes = qparams.resized(qparams.sizes + change).sizes

    # Rounding the scales for storage can undo the gain. The loss changes by dᵀ(BᵀHB)d − 2 dᵀ gradient.
    d = sizes - qparams.sizes
    gained = (d * ((BHB * d[:, None]).sum(-1) - 2 * gradient)).sum(1, keepdim=True) < 0
    return torch.where(gained, sizes, qparams.sizes)


def best_ratios(ratios: list[float], loss: Callable[[float], Tensor]) -> Tensor:
    """For each element of the loss, the first ratio at which it is least."""
    least = loss(ratios[0])
    best = torch.full_like(least, ratios[0])
    for ratio in ratios[1:]:
        found = loss(ratio)
        best, least = torch.where(found < least, ratio, best), torch.minimum(found, least)
    return best
