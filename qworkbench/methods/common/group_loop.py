"""GPTQ a group at a time, for GGUF's grids. Each group's scale is fitted when the group is reached.

By then, earlier errors have moved its weights, and the more so the fewer bits there are. A scale that is fitted
beforehand suits weights that are no longer there. So we fit a few scales to the moved weights, run GPTQ through the
group on each, and keep the one with the least loss. A group is still a run of neighbours, as a file needs.
"""

from typing import cast

import torch
from torch import Tensor

from qworkbench.grids import QuantizedWeight, Scheme
from qworkbench.grids.common.gguf import GgufGrid
from qworkbench.grids.common.groups import Groups
from qworkbench.kernels.gpu.graphs import replayed
from qworkbench.methods.common.group_search import best_fit, widest
from qworkbench.methods.common.hessian import Factor, diagonal_blocks

# Errors are passed on group by group within so many columns, and by one matrix product between them.
STRETCH = 128


def fit_and_round(W: Tensor, factor: Factor, scheme: Scheme) -> QuantizedWeight:
    """`factor` has to keep each group's columns together."""
    grid, start, R, order = cast(GgufGrid, scheme.kind), widest(W, scheme), factor.R, factor.order
    size, blocks = grid.group_size, diagonal_blocks(R, grid.group_size)
    inverses = torch.linalg.solve_triangular(blocks.mT, torch.eye(size).to(R), upper=False)
    blocks = blocks / blocks.amax((1, 2), keepdim=True)  # only a block's shape matters to its group
    # Transposed, so that each column of W is a contiguous row here, and in the order of solving.
    group_order = order[::size] // size
    errors = W.T.contiguous()[order]
    steps, zero_steps = (each.T.contiguous()[group_order] for each in start.super_steps)
    levels, fits = torch.empty_like(errors), W.new_empty(2, *steps.shape)
    for first in range(0, len(R), STRETCH):
        own, its = slice(first, first + STRETCH), slice(first // size, (first + STRETCH) // size)
        carried = R[:first, own].T @ errors[:first]
        by_group = inverses[its], blocks[its], steps[its], zero_steps[its]
        # Until a group is rounded, its errors are its weights.
        errors[own], levels[own], fits[:, its] = replayed(_stretch, grid, errors[own], carried, R[own, own], *by_group)
    codes = start.levels.codes(levels[order.argsort()].T, W.new_full((), grid.zero))
    return QuantizedWeight(codes.contiguous(), grid.holding(start, *fits[:, group_order.argsort()].mT.contiguous()))


def _stretch(grid: GgufGrid, columns: Tensor, carried: Tensor, R: Tensor, *by_group: Tensor) -> list[Tensor]:
    """Its errors, levels and fits. A group takes some 150 small operations, so a GPU is given them as one graph."""
    size, errors, found = grid.group_size, columns.clone(), []
    for j, (inverse, block, steps, zero_steps) in zip(range(0, len(R), size), zip(*by_group, strict=True), strict=True):
        own = slice(j, j + size)
        aim = columns[own].addmm(inverse, carried[own].addmm(R[:j, own].T, errors[:j]))
        levels, fit = best_fit(Groups(grid, aim, steps, zero_steps, block.diagonal()[:, None], block))
        errors[own].addcmul_(levels, fit[0], value=-1).add_(fit[1])
        found.append((levels, fit))
    return [errors, torch.cat([levels for levels, _ in found]), torch.stack([fit for _, fit in found], 1)]
