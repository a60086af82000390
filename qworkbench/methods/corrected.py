"""The default method: GPTQ, aimed at what the *original* model computes.

By the time a layer is solved, the layers before it are quantized, so its input X is already off. GPTQ
copies W's behaviour on that damaged input. Here we first move W, by ridge regression, to the W* that
best turns X into the original model's output Y:

    W* = W + (Y − X Wᵀ)ᵀ X (H + ridge × mean(diag H) × I)⁻¹

and quantize W* instead. The idea of a corrected target is that of QEP and Qronos. For layers
that write into the residual stream, `pipeline.targets` chooses a Y that cancels the stream's drift too.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qworkbench.grids import QuantizedWeight, Scheme
from qworkbench.grids.common.qparams import min_max_qparams
from qworkbench.grids.common.scales import refit_scales
from qworkbench.methods.clip import search_qparams
from qworkbench.methods.common.group_loop import fit_and_round
from qworkbench.methods.common.hessian import Factor, damped
from qworkbench.methods.common.method import METHODS, Method, RangeMethod, Solver, damping_setting, setting
from qworkbench.methods.common.problem import LayerProblem
from qworkbench.methods.common.row_shards import by_rows
from qworkbench.methods.gptq import act_order_setting, gptq
from qworkbench.models.finite import finite

AMPLE_TOKENS_PER_INPUT = 10


def textbook_move(W: Tensor, X: Tensor, Y: Tensor, ridge: float) -> Tensor:
    """W*, straight from the formula. `move_weights` needs neither X nor an inverse."""
    return W + (Y - X @ W.T).T @ X @ torch.linalg.inv(damped(X.T @ X, ridge))


@METHODS.add
@dataclass(frozen=True)
class Corrected(Solver):
    name = "corrected"
    summary = "GPTQ aimed at the original model's outputs, so each layer cancels the error before it"
    local = False
    corrects = finds_scales = finds_ranges = True

    act_order: bool = act_order_setting()
    damping: float = damping_setting(0.1)
    ridge: float = setting(
        0.4,
        "Ridge",
        "How firmly the correction of earlier layers' errors is held back. Left alone, it rises for few tokens",
    )

    @classmethod
    def clash(cls, other: type[Method]) -> str | None:
        return "it searches for its own ranges" if issubclass(other, RangeMethod) else None

    def automatic(self, tokens_per_input: float) -> dict[str, Any]:
        """The move fits the calibration text, so the less text there is, the less it is trusted."""
        shortfall = max(1.0, AMPLE_TOKENS_PER_INPUT / tokens_per_input)
        ridge, damping = self.ridge * shortfall ** (2 / 3), self.damping * shortfall**0.5
        return {"ridge": round(ridge, 2), "damping": round(damping, 2)}

    def solve(self, problem: LayerProblem) -> QuantizedWeight:
        W, H, scheme, dtype = problem.W, problem.H, problem.fit.scheme, problem.fit.dtype
        if problem.statistics and problem.statistics.cross_term:
            G = finite(problem.statistics.cross_term(W, H), f"The original model's output at {problem.names}")
            W = move_weights(W, G, problem.factor(self.ridge, self.act_order, setting="ridge"))
        factored = problem.factor(self.damping, self.act_order, group=scheme.kind.solved_together)
        unit = min_max_qparams(W, scheme, dtype).unit if scheme.kind.has_unit else None

        def solve(aim: Tensor) -> QuantizedWeight:
            return by_rows(
                aim, lambda rows, _: problem.refine(rows, solve_rows(rows, H, factored, scheme, dtype, unit))
            )

        return self.in_turn(problem, W, solve)

    def in_turn(self, problem: LayerProblem, W: Tensor, solve: Callable[[Tensor], QuantizedWeight]) -> QuantizedWeight:
        """The order in which rows are solved. Here it is all at once."""
        return solve(W)


def move_weights(W: Tensor, G: Tensor, ridged: Factor) -> Tensor:
    """W*, given G = (Y − X Wᵀ)ᵀ X and the factor of H with the ridge as its damping."""
    if ridged.damping is None:
        return W
    R, order = ridged.R, ridged.order
    # G (R Rᵀ)⁻¹ = G R⁻ᵀ R⁻¹
    half = torch.linalg.solve_triangular(R.T, G[:, order], upper=False, left=False)
    return W + torch.linalg.solve_triangular(R, half, upper=True, left=False)[:, order.argsort()]


def solve_rows(
    W: Tensor, H: Tensor, factor: Factor, scheme: Scheme, dtype: torch.dtype, unit: float | None = None
) -> QuantizedWeight:
    """Search the scales, run GPTQ on them, and refit them to the codes that it chose.

    On GGUF's grids, all three are done for one group at a time, if the `factor` keeps groups together.
    """
    if scheme.kind.fitted_in_turn and factor.group == scheme.group_size:
        return fit_and_round(W, factor, scheme)
    weight = gptq(W, factor, search_qparams(W, factor.importance, scheme, dtype, unit))
    return weight if factor.damping is None else refit_scales(W, damped(H, factor.damping), weight)
