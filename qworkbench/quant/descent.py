"""Coordinate descent: with all other weights held still, move each column to its best levels.

With G = E H, the best value for column j is ŵ_j + G_j / H_jj, and its nearest level never raises the
loss. Unlike GPTQ, this lets early columns answer for the errors of later ones. After each sweep the
scales are refitted.
"""

from torch import Tensor

from qworkbench.quant.gptq import BATCH
from qworkbench.quant.grid import QuantizedWeight
from qworkbench.quant.scales import refit_scales


def descend(W: Tensor, H: Tensor, weight: QuantizedWeight, sweeps: int) -> QuantizedWeight:
    """H must be damped, so that no H_jj is 0."""
    for _ in range(sweeps):
        weight = refit_scales(W, H, sweep(W, H, weight))
    return weight


def sweep(W: Tensor, H: Tensor, weight: QuantizedWeight) -> QuantizedWeight:
    grid, width = weight.grid, W.shape[1]
    size = width // grid.scales.shape[1]
    pull = H / H.diagonal()[:, None]
    # Transposed, so that each column of W is a contiguous row here.
    scales, zeros = grid.sizes.T.contiguous(), grid.zero_codes.T.contiguous()
    steps = weight.steps().flatten(1).T.contiguous()
    errors = (W - weight.dequantize()).T.contiguous()
    for start in range(0, width, BATCH):
        end = min(start + BATCH, width)
        moves = pull[start:end] @ errors  # G_j / H_jj, as things stand at the start of the batch
        changes = moves.new_zeros(moves.shape)
        for i, j in enumerate(range(start, end)):
            scale = scales[j // size]
            move = moves[i].addmv_(changes[:i].T, pull[j, start:j], alpha=-1)
            best = grid.levels.snap_(move.div_(scale).add_(steps[j]), zeros[j // size])
            changes[i] = (best - steps[j]).mul_(scale)
            steps[j] = best
        errors[start:end] -= changes
    return grid.weight(steps.T)
