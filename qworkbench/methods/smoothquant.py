"""SmoothQuant (Xiao et al., 2022): move the activations' outliers into the weights.

A token's activations share one scale, so one huge channel ruins the rest. Dividing channel j by

    t_j = max|X_j|^α / max|W_j|^(1 − α)

and multiplying W's column by it leaves the product as it was. α says how much of the trouble the weights take.
"""

import torch
from torch import Tensor


def smoothing_scales(activation_peaks: Tensor, weight_peaks: Tensor, smoothing: float) -> Tensor:
    t = activation_peaks.pow(smoothing) / weight_peaks.pow(1 - smoothing)
    # A channel that is silent, or that no weight reads, has nothing to move.
    return torch.where((activation_peaks > 0) & (weight_peaks > 0), t.clamp(1e-4, 1e4), 1.0)
