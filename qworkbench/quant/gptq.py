"""GPTQ (Frantar et al., 2022): round one column at a time, and let later columns make up for the error.

With H = R Rᵀ for an upper triangular R, the paper's updates come to

    ŵ_j = nearest(w_j + Σ_{k<j} E_k R_kj / R_jj),

which needs no inverse of H. The grid is fixed beforehand ("static groups"), so whatever the order of
the columns, each group is still a run of neighbours and the checkpoint needs no group index.
"""

import torch
from torch import Tensor

from qworkbench.quant.grid import Grid, QuantizedWeight
from qworkbench.quant.hessian import Factor

# Errors are passed on column by column within a batch, and by one matrix product between batches.
BATCH = 64


def gptq(W: Tensor, factor: Factor, grid: Grid) -> QuantizedWeight:
    order, width = factor.order, W.shape[1]
    feedback = (factor.R / factor.R.diagonal()).T.contiguous()  # feedback[j, k] = R_kj / R_jj
    group_of = order // (width // grid.scales.shape[1])
    scales, zeros = grid.scales.float().T, grid.zero_codes().T

    # Transposed, so that each column of W is a contiguous row here.
    columns = W.T[order].contiguous()
    errors = torch.empty_like(columns)
    codes = torch.empty_like(columns, dtype=torch.uint8)
    for start in range(0, width, BATCH):
        batch = slice(start, start + BATCH)
        aims = torch.addmm(columns[batch], feedback[batch, :start], errors[:start])
        scale, zero = scales[group_of[batch]], zeros[group_of[batch]]
        lowest, highest = -zero, grid.top_code - zero
        for i, j in enumerate(range(start, start + len(aims))):
            # Aim off target, to cancel the error made in earlier columns.
            aim = aims[i].addmv_(errors[start:j].T, feedback[j, start:j])
            steps = aim.div_(scale[i]).round_().clamp_(lowest[i], highest[i])
            torch.addcmul(columns[j], steps, scale[i], value=-1, out=errors[j])
        codes[batch] = (aims + zero).to(torch.uint8)  # each aim was rounded in place
    return QuantizedWeight(codes[order.argsort()].T.contiguous(), grid)
