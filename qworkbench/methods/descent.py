"""Coordinate descent: with all other weights held still, move each column to its best levels.

With G = E H, the best value for column j is ŵ_j + G_j / H_jj, and its nearest level never raises the
loss. Unlike GPTQ, this lets early columns answer for the errors of later ones. After each sweep the
scales are refitted.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from qworkbench.grids import QuantizedWeight
from qworkbench.grids.common.scales import refit_scales
from qworkbench.methods.common.column_loop import BATCH, Batch, nearest_in_column, round_columns
from qworkbench.methods.common.hessian import damped, diagonal_blocks, over_diagonal
from qworkbench.methods.common.method import METHODS, DescentMethod, damping_setting, setting


def textbook_sweep(W: Tensor, H: Tensor, weight: QuantizedWeight) -> Tensor:
    """One visit to each column. `sweep` gives the same far sooner."""
    rounded, nearest = weight.dequantize(), nearest_in_column(weight.qparams, W.shape[1])
    for j in range(W.shape[1]):
        rounded[:, j] = nearest(rounded[:, j] + (W - rounded) @ H[:, j] / H[j, j], j)
    return rounded


@METHODS.add
@dataclass(frozen=True)
class Descent(DescentMethod):
    name = "descent"
    summary = "Revisit each code and scale in turn, and keep any change that helps"

    sweeps: int = setting(2, "Sweeps", "How many times descent visits every weight", least=1)
    damping: float = damping_setting(0.01)

    def refine(self, W: Tensor, H: Tensor, weight: QuantizedWeight) -> QuantizedWeight:
        # It divides by H_jj, which is 0 for a silent channel unless there is some damping.
        return descend(W, damped(H, max(self.damping, 1e-6)), weight, self.sweeps)


def descend(W: Tensor, H: Tensor, weight: QuantizedWeight, sweeps: int) -> QuantizedWeight:
    """H must be damped, so that no H_jj is 0."""
    for _ in range(sweeps):
        weight = refit_scales(W, H, sweep(W, H, weight))
    return weight


def sweep(W: Tensor, H: Tensor, weight: QuantizedWeight) -> QuantizedWeight:
    qparams, width, dim = weight.qparams, W.shape[1], weight.qparams.scheme.kind.dim
    size = width // qparams.scales.shape[1]
    pull = over_diagonal(H, dim)
    # Transposed, so that each column of W is a contiguous row here.
    scales, zeros = qparams.sizes.T.contiguous(), qparams.zero_codes.T.contiguous()
    steps = weight.steps().flatten(1).T.contiguous()
    errors = (W - weight.dequantize()).T.contiguous()
    group_of = torch.arange(width, device=W.device) // size
    for start in range(0, width, BATCH):
        batch = slice(start, start + BATCH)
        own = scales[group_of[batch]], zeros[group_of[batch]]
        # This is GPTQ's loop, with each column's error measured from where it stands now.
        now = steps[batch] * own[0]
        aims, drops = torch.addmm(now, pull[batch], errors, out=steps[batch]), torch.empty_like(now)
        metrics = diagonal_blocks(H[batch, batch], dim) if dim > 1 else None
        round_columns(Batch(aims, drops, now, *own, pull[batch, batch], qparams.levels, metrics, on_grid=True))
        errors[batch] += drops
    return qparams.weight(steps.T)
