"""AutoRound (Cheng et al., 2023): learn an offset for each weight, which decides whether it is rounded up or down.

The clipping is learned too, by sign descent on the error of a whole block's output.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from qworkbench.grids import QParams, QuantizedWeight
from qworkbench.methods.common.method import METHODS, TuningMethod, rate_setting
from qworkbench.methods.common.ranges import Fit
from qworkbench.methods.common.soft_rounding import soft_round


@METHODS.add
@dataclass(frozen=True)
class AutoRound(TuningMethod):
    name = "autoround"
    summary = "Learn whether to round each weight up or down, from each block's output"
    paper = "Cheng et al., 2023"
    finds_scales = full_range = revisits_codes = True
    windows_per_step = 8  # sign descent needs a steadier gradient than Adam does

    learning_rate: float = rate_setting(0.005)

    def learner(self, W: Tensor, start: QuantizedWeight, fit: Fit) -> "LearnedRounding":
        return LearnedRounding(W, start)

    def optimizer(self, parameters: list[Tensor], log_scales: list[Tensor]) -> torch.optim.Optimizer:
        """Sign descent: every step has the same length, so it is known how far a parameter can go."""
        optimizer = torch.optim.SGD(parameters, self.learning_rate)

        def keep_signs(*_: object) -> None:
            for gradient in (parameter.grad for parameter in parameters if parameter.grad is not None):
                gradient.sign_()

        optimizer.register_step_pre_hook(keep_signs)
        return optimizer


class LearnedRounding:
    """It starts from another solver's codes, with each weight as near its own value as they allow."""

    WIDEST = 1.1

    def __init__(self, W: Tensor, start: QuantizedWeight) -> None:
        self._grid, steps = start.qparams, start.steps()
        aim = start.qparams.grouped(W) / start.qparams.sizes[..., None]
        spacing = start.qparams.levels.spacing(steps + (aim - steps).sign() * 1e-3)
        # A weight that the solver sent to a further level starts well inside that level's reach. On its
        # edge, the very first step would undo half of the solver's choices.
        slack = spacing * torch.full_like(aim, 0.25).masked_fill_((aim - steps).abs() <= spacing / 2, 0.499)
        self._weights = (aim.clamp(steps - slack, steps + slack) * start.qparams.sizes[..., None]).flatten(1)
        self._ratios = W.new_ones(2, *steps.shape[:2], requires_grad=True)
        self._offsets = torch.zeros_like(steps, requires_grad=True)
        self.parameters = [self._ratios, self._offsets]

    def __call__(self, W: Tensor) -> tuple[Tensor, QParams, Tensor]:
        self._ratios.data.clamp_(0.1, self.WIDEST)
        return soft_round(self._weights, self._grid, self._ratios, self._offsets)
