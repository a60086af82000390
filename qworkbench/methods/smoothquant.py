"""SmoothQuant (Xiao et al., 2022): move the activations' outliers into the weights.

A token's activations share one scale, so one huge channel ruins the rest. Dividing channel j by

    t_j = max|X_j|^α / max|W_j|^(1 − α)

and multiplying W's column by it leaves the product as it was. α says how much of the trouble the weights take.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qworkbench.methods.common.method import METHODS, ScalingMethod, setting
from qworkbench.methods.common.problem import ScalingProblem
from qworkbench.models.structure.folds import Fold


def smoothing_scales(activation_peaks: Tensor, weight_peaks: Tensor, smoothing: float) -> Tensor:
    t = activation_peaks.pow(smoothing) / weight_peaks.pow(1 - smoothing)
    # A channel that is silent, or that no weight reads, has nothing to move.
    return torch.where((activation_peaks > 0) & (weight_peaks > 0), t.clamp(1e-4, 1e4), 1.0)


@METHODS.add
@dataclass(frozen=True)
class SmoothQuant(ScalingMethod):
    name = "smoothquant"
    summary = "Move the activations' outliers into the weights"
    paper = "Xiao et al., 2022"
    local = False
    groups_down = True

    smoothing: float = setting(0.5, "Smoothing", "How much of the outliers the weights take, from 0 to 1", most=1)

    def folds(self, possible: Sequence[Fold]) -> list[Fold]:
        """As published, it smooths only what comes out of a norm."""
        return [fold for fold in possible if fold.gain_offset is not None]

    def scales(self, problem: ScalingProblem) -> Tensor:
        weight_peaks = torch.cat([W for W, _ in problem.layers]).abs().amax(0)
        return smoothing_scales(problem.inputs().peaks, weight_peaks, self.smoothing)
