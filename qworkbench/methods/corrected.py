"""The default method: GPTQ, aimed at what the *original* model computes.

By the time a layer is solved, the layers before it are quantized, so its input X is already off. GPTQ
copies W's behaviour on that damaged input. Here we first move W, by ridge regression, to the W* that
best turns X into the original model's output Y:

    W* = W + (Y − X Wᵀ)ᵀ X (H + ridge × mean(diag H) × I)⁻¹

and quantize W* instead. The idea of a corrected target is that of QEP and Qronos. For layers
that write into the residual stream, `pipeline.targets` chooses a Y that cancels the stream's drift too.
"""

import torch
from torch import Tensor

from qworkbench.grids.qparams import QuantizedWeight
from qworkbench.grids.scales import refit_scales, search_grid
from qworkbench.methods.common.hessian import Factor, damped
from qworkbench.methods.gptq import gptq
from qworkbench.recipe import Scheme


def move_weights(W: Tensor, G: Tensor, ridged: Factor) -> Tensor:
    """W*, given G = (Y − X Wᵀ)ᵀ X and the factor of H with the ridge as its damping."""
    if ridged.damping is None:
        return W
    R, order = ridged.R, ridged.order
    # G (R Rᵀ)⁻¹ = G R⁻ᵀ R⁻¹
    half = torch.linalg.solve_triangular(R.T, G[:, order], upper=False, left=False)
    return W + torch.linalg.solve_triangular(R, half, upper=True, left=False)[:, order.argsort()]


def solve(
    W: Tensor, H: Tensor, factor: Factor, scheme: Scheme, dtype: torch.dtype, unit: float | None = None
) -> QuantizedWeight:
    """Search the scales, run GPTQ on them, and refit them to the codes that it chose."""
    weight = gptq(W, factor, search_grid(W, factor.importance, scheme, dtype, unit))
    return weight if factor.damping is None else refit_scales(W, damped(H, factor.damping), weight)
