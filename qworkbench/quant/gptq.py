"""GPTQ (Frantar et al., 2022): round one column at a time, and let later columns make up for the error.

With H = R Rᵀ for an upper triangular R, the paper's updates come to

    ŵ_j = nearest(w_j + Σ_{k<j} E_k R_kj / R_jj),

which needs no inverse of H. The grid is fixed beforehand ("static groups"), so whatever the order of
the columns, each group is still a run of neighbours and the checkpoint needs no group index.
"""

import torch
from torch import Tensor

from qworkbench.quant.columns import BATCH, Batch, round_columns
from qworkbench.quant.grid import Grid, QuantizedWeight
from qworkbench.quant.hessian import Factor


def gptq(W: Tensor, factor: Factor, grid: Grid) -> QuantizedWeight:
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
