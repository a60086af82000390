"""GPTQ (Frantar et al., 2022): round one column at a time, and let later columns make up for the error.

With H = R Rᵀ for an upper triangular R, the paper's updates come to

    ŵ_j = nearest(w_j + Σ_{k<j} E_k R_kj / R_jj),

which needs no inverse of H. The grid is fixed beforehand ("static groups"), so whatever the order of
the columns, each group is still a run of neighbours and the checkpoint needs no group index.
"""

from dataclasses import replace

import torch
from torch import Tensor

from qworkbench.grids.qparams import QParams, QuantizedWeight
from qworkbench.methods.common.column_loop import BATCH, Batch, round_columns
from qworkbench.methods.common.hessian import Factor
from qworkbench.methods.common.ranges import Fit


def gptq(W: Tensor, factor: Factor, grid: QParams) -> QuantizedWeight:
    order, width = factor.order, W.shape[1]
    feedback = (factor.R / factor.R.diagonal()).T.contiguous()  # feedback[j, k] = R_kj / R_jj
    group_of = order // (width // grid.scales.shape[1])
    scales, zeros = grid.sizes.T, grid.zero_codes.T

    # Transposed, so that each column of W is a contiguous row here.
    columns = W.T[order].contiguous()
    errors, steps = torch.empty_like(columns), torch.empty_like(columns)
    for start in range(0, width, BATCH):
        batch = slice(start, start + BATCH)
        aims = torch.addmm(columns[batch], feedback[batch, :start], errors[:start], out=steps[batch])
        own = scales[group_of[batch]], zeros[group_of[batch]]
        round_columns(Batch(aims, errors[batch], columns[batch], *own, feedback[batch, batch], grid.levels))
    return grid.weight(steps[order.argsort()].T.contiguous())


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
    grids = [group.grid for group in groups]
    zeros = [grid.zeros for grid in grids if grid.zeros is not None]
    scales = torch.cat([grid.scales for grid in grids], 1)
    grid = replace(grids[0], scheme=fit.scheme, scales=scales, zeros=torch.cat(zeros, 1) if zeros else None)
    codes = torch.cat([group.codes for group in groups], 1)
    return QuantizedWeight.reordered(codes[:, order.argsort()], grid, order)
