"""GPTQ (Frantar et al., 2022): round one column at a time, and let later columns make up for the error.

With H = R Rᵀ for an upper triangular R, the paper's updates come to

    ŵ_j = nearest(w_j + Σ_{k<j} E_k R_kj / R_jj),

which needs no inverse of H. The grid is fixed beforehand ("static groups"), so whatever the order of
the columns, each group is still a run of neighbours and the checkpoint needs no group index.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from qworkbench.core.errors import SettingError
from qworkbench.grids import GRIDS, QParams, QuantizedWeight
from qworkbench.methods.common.column_loop import BATCH, Batch, nearest_in_column, round_columns
from qworkbench.methods.common.group_loop import fit_and_round
from qworkbench.methods.common.hessian import Factor, diagonal_blocks, over_diagonal
from qworkbench.methods.common.method import METHODS, Solver, damping_setting, setting
from qworkbench.methods.common.problem import LayerProblem, Rounded, Unpacked
from qworkbench.methods.common.ranges import Fit
from qworkbench.methods.common.row_shards import by_rows

if TYPE_CHECKING:
    from qworkbench.recipe import Recipe


def textbook_gptq(W: Tensor, H: Tensor, qparams: QParams) -> Tensor:
    """The paper's algorithm, a column at a time, for a damped H. `gptq` gives the same far sooner."""
    W, nearest = W.clone(), nearest_in_column(qparams, W.shape[1])
    U = torch.linalg.cholesky(torch.linalg.inv(H), upper=True)
    for j in range(W.shape[1]):
        rounded = nearest(W[:, j], j)
        error = (W[:, j] - rounded) / U[j, j]
        W[:, j + 1 :] -= error[:, None] * U[j, j + 1 :]  # later columns make up for it
        W[:, j] = rounded
    return W


def act_order_setting() -> Any:
    return setting(True, "Largest inputs first", "act_order: round the columns with the largest inputs first")


@METHODS.add
@dataclass(frozen=True)
class GPTQ(Solver):
    name = "gptq"
    summary = "Round column by column, and let later columns make up for the error"
    paper = "Frantar et al., 2022"
    holds_columns = True

    act_order: bool = act_order_setting()
    damping: float = damping_setting(0.01)
    static_groups: bool = setting(
        True, "Static groups", "Fix each group's scale beforehand, and not as its columns are reached"
    )

    @property
    def scatters(self) -> bool:
        return self.act_order and not self.static_groups

    def check(self, recipe: "Recipe") -> None:
        for layer in () if self.static_groups else recipe.kinds_of_layer:
            if GRIDS[layer["grid"]].group_size:
                raise SettingError(f"The groups of {layer['grid']!r} are static.", "Leave static_groups out.")

    def solve(self, problem: LayerProblem) -> Rounded:
        fit, floats = problem.fit, problem.fit.options.float_columns
        if floats >= len(problem.H):
            raise SettingError(
                f"float_columns is {floats}, and {problem.names} has {len(problem.H)} inputs.", "Give fewer."
            )
        searches = any(method.finds_ranges and method.finds_scales for method in problem.stack)
        if searches and fit.scheme.kind.fitted_in_turn:  # the search is then better made as each group is reached
            factored = problem.factor(self.damping, self.act_order, group=fit.scheme.kind.solved_together)
            return by_rows(problem.W, lambda rows, _: problem.refine(rows, fit_and_round(rows, factored, fit.scheme)))
        factored = problem.factor(self.damping, self.act_order, floats)
        W, qparams = problem.ranges(factored.importance)
        if floats or (not self.static_groups and fit.scheme.group_size):
            values, groups = gptq_by_groups(W, factored, fit)
            return Unpacked(values) if floats else problem.refine(W, side_by_side(groups, fit, factored.order))
        return problem.by_rows(W, qparams, lambda rows, own: gptq(rows, factored, own))


def gptq(W: Tensor, factor: Factor, qparams: QParams) -> QuantizedWeight:
    """On a grid of vectors, read j as a run of columns and R_jj as its block. `factor` has to keep those together."""
    order, width, dim = factor.order, W.shape[1], qparams.scheme.kind.dim
    feedback = over_diagonal(factor.R.T, dim)  # feedback[j, k] = R_kj / R_jj
    group_of = order // (width // qparams.scales.shape[1])
    scales, zeros = qparams.sizes.T, qparams.zero_codes.T

    # Transposed, so that each column of W is a contiguous row here.
    columns = W.T[order].contiguous()
    errors, steps = torch.empty_like(columns), torch.empty_like(columns)
    for start in range(0, width, BATCH):
        batch = slice(start, start + BATCH)
        aims = torch.addmm(columns[batch], feedback[batch, :start], errors[:start], out=steps[batch])
        own = scales[group_of[batch]], zeros[group_of[batch]]
        metrics = (R := diagonal_blocks(factor.R[batch, batch], dim)) @ R.mT if dim > 1 else None
        round_columns(Batch(aims, errors[batch], columns[batch], *own, feedback[batch, batch], qparams.levels, metrics))
    return qparams.weight(steps[order.argsort()].T.contiguous())


def gptq_by_groups(W: Tensor, factor: Factor, fit: Fit) -> tuple[Tensor, list[QuantizedWeight]]:
    """The paper's dynamic groups: each is the next run of columns in `factor.order`, with a grid that is fitted to
    them as earlier errors have moved them. Returns the rounded weights, and the groups in the order of solving.

    The last `float_columns` make up for all the others, and are not rounded. That is OWQ (Lee et al., 2023).
    """
    R, columns, width = factor.R, W[:, factor.order], W.shape[1]
    rounded = width - fit.options.float_columns
    size = fit.scheme.group_size or rounded
    whole = replace(fit, scheme=replace(fit.scheme, group_size=None))
    errors, groups = torch.zeros_like(columns), []

    def moved(start: int, end: int) -> Tensor:
        carried = errors[:, :start] @ R[:start, start:end]
        own = R[start:end, start:end]
        return columns[:, start:end] + torch.linalg.solve_triangular(own, carried, upper=True, left=False)

    for start in range(0, rounded, size):
        end = min(start + size, rounded)
        aim, in_turn = moved(start, end), torch.arange(end - start, device=W.device)
        groups.append(gptq(aim, Factor(R[start:end, start:end], in_turn, factor.damping), whole(aim)))
        errors[:, start:end] = columns[:, start:end] - groups[-1].dequantize()
    parts = [group.dequantize() for group in groups] + ([moved(rounded, width)] if rounded < width else [])
    return torch.cat(parts, 1)[:, factor.order.argsort()], groups


def side_by_side(groups: list[QuantizedWeight], fit: Fit, order: Tensor) -> QuantizedWeight:
    """One weight, from groups that were solved with the columns in `order`."""
    whole = QuantizedWeight.stacked(groups, axis=1)
    return QuantizedWeight.reordered(whole.codes[:, order.argsort()], replace(whole.qparams, scheme=fit.scheme), order)
