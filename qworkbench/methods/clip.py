"""Clipping: a narrower range cuts off a group's largest weights, and rounds all the others more finely."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from qworkbench.core.errors import SettingError
from qworkbench.grids import QParams, Scheme
from qworkbench.methods.common.group_search import search_groups
from qworkbench.methods.common.hessian import damped
from qworkbench.methods.common.method import METHODS, RangeMethod
from qworkbench.methods.common.problem import LayerProblem

if TYPE_CHECKING:
    from qworkbench.recipe import Recipe

CANDIDATES = 13


def search_qparams(
    W: Tensor, importance: Tensor, scheme: Scheme, dtype: torch.dtype, unit: float | None = None
) -> QParams:
    """For each group, the multiple of its scale with the least Σ importance × error². importance: (inputs,) or as W."""
    if scheme.kind.fitted_in_turn:
        return search_groups(W, importance, scheme)
    start = scheme.kind.full_range(W, scheme, dtype)
    start = start if unit is None else start.with_unit(unit)
    importance = (importance / importance.max()).unflatten(-1, (start.scales.shape[1], -1))
    span = scheme.kind.search_span(scheme.bits)
    best, least = start.sizes, torch.full_like(start.sizes, torch.inf)
    for multiple in [1.0, *torch.linspace(*span, CANDIDATES, dtype=torch.float64).tolist()]:
        qparams = start.resized(start.sizes * multiple)
        loss = qparams.errors(W).square_().mul_(importance).sum(-1)
        best, least = torch.where(loss < least, qparams.sizes, best), torch.minimum(loss, least)
    return start.resized(best)


@METHODS.add
@dataclass(frozen=True)
class Clip(RangeMethod):
    name = "clip"
    summary = "Search for each group's range, clipping its largest weights where that pays"
    finds_scales = True

    def check(self, recipe: "Recipe") -> None:
        if recipe.stack.values.get("static_groups") is False:
            raise SettingError("'clip' searches for the ranges of static groups.", "Leave out static_groups.")

    def ranges(self, problem: LayerProblem, importance: Tensor | None) -> tuple[Tensor, QParams] | None:
        if problem.statistics is None:
            return None
        importance = damped(problem.H, 0.01).diagonal() if importance is None else importance
        return problem.W, search_qparams(problem.W, importance, problem.fit.scheme, problem.fit.dtype)
