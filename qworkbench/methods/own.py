"""Run a solver that the user wrote, and check its answer.

It is a function `solver(W, H, nearest)`, which returns the rounded weights:

    W: the float weights, (outputs, inputs). It is a copy, and may be changed.
    H: XᵀX for the layer's calibration input X, (inputs, inputs), with no damping. A copy too.
    nearest(values, column): for `values` of (outputs,), the nearest that this column's grid can hold.
        Where one code stands for several weights, give those columns together, and the number of the first.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from qworkbench.core.errors import SettingError
from qworkbench.grids import QParams, QuantizedWeight
from qworkbench.methods.common.column_loop import nearest_in_column
from qworkbench.methods.common.method import METHODS, Solver
from qworkbench.methods.common.problem import LayerProblem

OwnSolver = Callable[[Tensor, Tensor, Callable[[Tensor, int], Tensor]], Tensor]


@METHODS.add
@dataclass(frozen=True)
class Own(Solver):
    name = "own"
    summary = "A function of yours, given as study.quantize(recipe, solver=...)"
    local = standalone = False
    takes_function = True

    def solve(self, problem: LayerProblem) -> QuantizedWeight:
        W, qparams = problem.ranges()
        return problem.refine(W, solve_with(problem.function, W, problem.H, qparams, problem.names))


def solve_with(solver: OwnSolver, W: Tensor, H: Tensor, qparams: QParams, names: str) -> QuantizedWeight:
    answer = solver(W.clone(), H.clone(), nearest_in_column(qparams, W.shape[1]))
    if not isinstance(answer, Tensor) or answer.shape != W.shape:
        found = f"a tensor of shape {tuple(answer.shape)}" if isinstance(answer, Tensor) else repr(answer)[:40]
        raise SettingError(f"For {names}, the solver returned {found}.", f"Return a tensor like W: {tuple(W.shape)}.")
    answer = answer.to(W)
    weight = qparams.round(answer.nan_to_num())
    if strays := int((~torch.isclose(answer, weight.dequantize(), rtol=1e-4, atol=1e-12)).sum()):
        raise SettingError(
            f"For {names}, {strays:,} of the solver's weights are not on the grid.",
            "Each column that it returns has to come from nearest(values, column), and be finite.",
        )
    return weight
