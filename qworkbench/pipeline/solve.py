"""Hand one stage's weights and statistics to the recipe's method, and note any fallback."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from qworkbench.errors import NumericalError
from qworkbench.models.structure import Layer
from qworkbench.pipeline.targets import MissSum
from qworkbench.quant import corrected
from qworkbench.quant.gptq import gptq
from qworkbench.quant.grid import QuantizedWeight, min_max_grid
from qworkbench.quant.hessian import Factor, factor
from qworkbench.recipe import Recipe, Scheme


@dataclass(frozen=True)
class Statistics:
    """What calibration showed of one stage. Only the corrected method has a `miss`."""

    H: Tensor
    miss: MissSum | None


class Solver:
    def __init__(self, recipe: Recipe, scale_dtype: torch.dtype) -> None:
        self.recipe = recipe
        self.scale_dtype = scale_dtype
        self.notices: list[str] = []

    def solve(
        self, weights: Mapping[Layer, Tensor], schemes: Mapping[str, Scheme], statistics: Statistics | None
    ) -> dict[Layer, QuantizedWeight]:
        """Layers with one input and one scheme are stacked: the loop over columns then runs once for all."""
        stacks: dict[Scheme, list[Layer]] = {}
        for layer in weights:
            stacks.setdefault(schemes[layer.name], []).append(layer)
        solved: dict[Layer, QuantizedWeight] = {}
        for scheme, layers in stacks.items():
            W = torch.cat([weights[layer] for layer in layers])
            stacked = self._solve(W, scheme, statistics, ", ".join(layer.name for layer in layers))
            solved |= zip(layers, stacked.split([layer.outputs for layer in layers]), strict=True)
        return solved

    def _solve(self, W: Tensor, scheme: Scheme, statistics: Statistics | None, names: str) -> QuantizedWeight:
        if statistics is None:
            return min_max_grid(W, scheme, self.scale_dtype).round(W)
        H = _finite(statistics.H, f"The calibration input of {names}")
        factored = self._factor(H, "damping", names)
        if statistics.miss is None:
            return gptq(W, factored, min_max_grid(W, scheme, self.scale_dtype))
        G = _finite(statistics.miss.total(W, H), f"The original model's output at {names}")
        target = corrected.move_weights(W, G, self._factor(H, "ridge", names)) if factored.damping is not None else W
        return corrected.solve(target, H, factored, scheme, self.scale_dtype)

    def _factor(self, H: Tensor, setting: str, names: str) -> Factor:
        asked = getattr(self.recipe, setting)
        factored = factor(H, asked, bool(self.recipe.act_order))
        if factored.damping is None:
            self.notices.append(f"{names}: calibration gave no usable input, so weights were rounded to nearest.")
        elif factored.damping != asked:
            self.notices.append(
                f"{names}: the Hessian was singular, so {setting} was raised from {asked:g} to {factored.damping:g}."
            )
        return factored


def _finite(statistic: Tensor, what: str) -> Tensor:
    if not statistic.isfinite().all():
        raise NumericalError(
            f"{what} holds NaN or infinite values.",
            "If the model runs in float16, load it with dtype='bfloat16'. Otherwise check the layers before it.",
        )
    return statistic
