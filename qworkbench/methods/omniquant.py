"""OmniQuant (Shao et al., 2023): learn how far to clip each bound of each group's range, and a scale for each channel.

Both are learned by gradient descent on the error of a whole block's output.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from qworkbench.core.errors import SettingError
from qworkbench.grids import QParams, QuantizedWeight
from qworkbench.grids.common.options import grid_options
from qworkbench.methods.awq import AWQ, clip_setting
from qworkbench.methods.common.method import METHODS, DescentMethod, Method, Solver, TuningMethod, rate_setting, setting
from qworkbench.methods.common.problem import LayerProblem
from qworkbench.methods.common.ranges import Fit
from qworkbench.methods.common.soft_rounding import soft_round

if TYPE_CHECKING:
    from qworkbench.recipe import Recipe


@METHODS.add
@dataclass(frozen=True)
class OmniQuant(TuningMethod):
    name = "omniquant"
    summary = "Learn clipping and channel scales by gradient descent on each block's output"
    paper = "Shao et al., 2023"

    learning_rate: float = rate_setting(0.01)
    learn_clipping: bool = setting(True, "Learn clipping", "Otherwise it stays as it starts")
    learn_scales: bool = setting(True, "Learn channel scales", "Besides the clipping")
    scale_rate: float = setting(0.5, "Scales' rate", "The channel scales' learning rate, as a multiple of the other")
    weight_decay: float = setting(0.0, "Weight decay", "Of what is learned")
    augmented_loss: bool = setting(
        False, "Augmented loss", "Aim also at what the float block makes of the quantized input"
    )
    awq_clip: str = clip_setting("none")

    @classmethod
    def clash(cls, other: type[Method]) -> str | None:
        solves = other.calibrated and issubclass(other, Solver | DescentMethod)
        return "it ends by rounding to nearest" if solves else None

    @property
    def needs_hessian(self) -> bool:
        return AWQ(awq_clip=self.awq_clip).needs_hessian

    @property
    def transforms(self) -> bool:
        return self.learn_scales

    @property
    def augments(self) -> bool:
        return self.augmented_loss

    def check(self, recipe: "Recipe") -> None:
        if not (self.learn_clipping or self.learn_scales):
            raise SettingError("'omniquant' is left with nothing to learn.", "Learn the clipping, the scales or both.")
        if recipe.static and self.learn_scales:
            raise SettingError(
                "Static activation scales would be out of date once 'omniquant' had learned its own scales.",
                "Set learn_scales=False, or use a scale for each token.",
            )
        for text in (layer["grid_options"] for layer in recipe.kinds_of_layer):
            if grid_options(text).via or grid_options(text).fit != "minmax":
                raise SettingError(
                    f"grid_options cannot be {text!r}: 'omniquant' learns its ranges from the weights as they are.",
                    "Leave out fit and via.",
                )

    def ranges(self, problem: LayerProblem, importance: Tensor | None) -> tuple[Tensor, QParams] | None:
        return AWQ(awq_clip=self.awq_clip).ranges(problem, importance)

    def learner(self, W: Tensor, start: QuantizedWeight, fit: Fit) -> "LearnedClipping":
        return LearnedClipping(W, start, fit, self.learn_clipping)

    def optimizer(self, parameters: list[Tensor], log_scales: list[Tensor]) -> torch.optim.Optimizer:
        optimizer = torch.optim.AdamW([{"params": parameters}], self.learning_rate, weight_decay=self.weight_decay)
        optimizer.add_param_group({"params": log_scales, "lr": self.learning_rate * self.scale_rate})
        return optimizer


class LearnedClipping:
    """Each bound of the min-max range is scaled by the sigmoid of a learned number."""

    def __init__(self, W: Tensor, start: QuantizedWeight, fit: Fit | None = None, learns: bool = True) -> None:
        """If it `learns` nothing, the clipping stays as it starts."""
        self._fit, self._unit = fit or Fit(start.qparams.scheme, start.qparams.scales.dtype), start.qparams.unit
        # Start from any clipping that has been found already, or else from almost none: sigmoid(4) = 0.98.
        widest = self._widest(W)
        self._start = (start.qparams.sizes / widest.sizes).abs().repeat(2, 1, 1)
        if widest.zeros is not None:  # the two bounds may have been clipped differently
            found, whole = (
                torch.stack(qparams.levels.bounds(qparams.zero_codes)[::-1]) for qparams in (start.qparams, widest)
            )
            self._start *= torch.where(whole == 0, 1, found / whole)
        self.parameters = [self._start.clamp(0.05, 0.982).logit().requires_grad_()] if learns else []

    def __call__(self, W: Tensor) -> tuple[Tensor, QParams, Tensor]:
        # The range follows W, which learned scales change. Its gradient has to follow too.
        base, (low, high) = self._widest(W.detach()), self._fit.range(W)
        reach = (torch.maximum(-low, high) if base.scheme.symmetric else high - low).clamp(min=1e-30)
        ratios = self.parameters[0].sigmoid() if self.parameters else self._start
        ratios = torch.stack([self._fit.shared(bound, "mean") for bound in ratios])
        return soft_round(W, base, ratios * (reach / reach.detach()))

    def _widest(self, W: Tensor) -> QParams:
        return self._fit(W).with_unit(self._unit)
