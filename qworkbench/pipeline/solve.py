"""Hand one stage's weights and statistics to the recipe's methods, and note any fallback."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from qworkbench.errors import NumericalError
from qworkbench.models.structure import Layer
from qworkbench.pipeline.targets import MissSum
from qworkbench.quant import awq, corrected
from qworkbench.quant.descent import descend
from qworkbench.quant.gptq import gptq
from qworkbench.quant.grid import Grid, QuantizedWeight, min_max_grid
from qworkbench.quant.guided import solve_in_parts
from qworkbench.quant.hessian import Factor, damped, factor
from qworkbench.quant.hqq import hqq_grid
from qworkbench.quant.own import OwnSolver, solve_with
from qworkbench.quant.scales import full_range_grid, search_grid
from qworkbench.recipe import Recipe, Scheme


@dataclass(frozen=True)
class Statistics:
    """What calibration showed of one stage. Correcting methods have a `miss`, and "guided" has `curvatures` too."""

    H: Tensor
    miss: MissSum | None
    curvatures: Mapping[Layer, Tensor]


class Solver:
    def __init__(self, recipe: Recipe, scale_dtype: torch.dtype, own: OwnSolver | None = None) -> None:
        self._own = own
        self.recipe = recipe
        self.scale_dtype = scale_dtype
        self.notices: list[str] = []
        self._methods = set(recipe._stack.values())
        self._awq_clips = recipe.awq_clip in ("clamp", "range")

    @property
    def needs_hessian(self) -> bool:
        return self._awq_clips or self.recipe._corrects or bool(self._methods & {"gptq", "own", "clip", "descent"})

    def solve(
        self,
        weights: Mapping[Layer, Tensor],
        schemes: Mapping[str, Scheme],
        statistics: Statistics | None,
        clippable: Mapping[Layer, Tensor],
    ) -> dict[Layer, QuantizedWeight]:
        """Layers with one input and one scheme are stacked: the loop over columns then runs once for all."""
        stacks: dict[Scheme, list[Layer]] = {}
        for layer, W in weights.items():
            if not W.isfinite().all():
                raise NumericalError(
                    f"The weights of {layer.name} hold NaN or infinite values.",
                    "The original model is damaged: fetch it again.",
                )
            stacks.setdefault(schemes[layer.name], []).append(layer)
        solved: dict[Layer, QuantizedWeight] = {}
        for scheme, layers in stacks.items():
            W, rows = (torch.cat([each[layer] for layer in layers]) for each in (weights, clippable))
            stacked = self._solve(W, rows, scheme, statistics, layers)
            solved |= zip(layers, stacked.split([layer.outputs for layer in layers]), strict=True)
        return solved

    def _solve(
        self, W: Tensor, clippable: Tensor, scheme: Scheme, statistics: Statistics | None, layers: list[Layer]
    ) -> QuantizedWeight:
        if statistics is None:
            return self._plain_grid(W, scheme).round(W)
        names = ", ".join(layer.name for layer in layers)
        H = finite(statistics.H, f"The calibration input of {names}")
        if not H.any():
            self.notices.append(f"{names}: calibration gave no input, so the weights were rounded to nearest.")
            return self._plain_grid(W, scheme).round(W)
        if statistics.miss is None:
            return self._imitate(W, H, clippable, scheme, names)

        G = finite(statistics.miss.total(W, H), f"The original model's output at {names}")
        W = corrected.move_weights(W, G, self._factor(H, "ridge", names))
        factored = self._factor(H, "damping", names)
        unit = min_max_grid(W, scheme, self.scale_dtype).unit

        def solve(aim: Tensor) -> QuantizedWeight:
            return self._descend(aim, H, corrected.solve(aim, H, factored, scheme, self.scale_dtype, unit))

        if any(layer not in statistics.curvatures for layer in layers):
            return solve(W)
        curvatures = [statistics.curvatures[layer] for layer in layers]
        return solve_in_parts(W, curvatures, self.recipe.output_damping or 0, solve)

    def _imitate(self, W: Tensor, H: Tensor, clippable: Tensor, scheme: Scheme, names: str) -> QuantizedWeight:
        """The methods that copy the layer as it is, whatever has happened to its input."""
        factored = self._factor(H, "damping", names) if "gptq" in self._methods else None
        if "clip" in self._methods:
            importance = damped(H, 0.01).diagonal() if factored is None else factored.importance
            grid = search_grid(W, importance, scheme, self.scale_dtype)
        else:
            grid = self._plain_grid(W, scheme)
        if self._awq_clips:
            grid = awq.clipped_grid(W, H, grid, clippable)
            W = awq.clamped(W, grid) if self.recipe.awq_clip == "clamp" else W
        if self._own:
            return self._descend(W, H, solve_with(self._own, W, H, grid, names))
        return self._descend(W, H, grid.round(W) if factored is None else gptq(W, factored, grid))

    def _descend(self, W: Tensor, H: Tensor, weight: QuantizedWeight) -> QuantizedWeight:
        if not self.recipe.sweeps:
            return weight
        # Descent divides by H_jj, which is 0 for a silent channel unless there is some damping.
        return descend(W, damped(H, max(self.recipe.damping or 0, 1e-6)), weight, self.recipe.sweeps)

    def _plain_grid(self, W: Tensor, scheme: Scheme) -> Grid:
        """The grid that needs no calibration."""
        if "hqq" in self._methods:
            return hqq_grid(W, scheme, self.scale_dtype)
        make = full_range_grid if "autoround" in self._methods else min_max_grid
        return make(W, scheme, self.scale_dtype)

    def _factor(self, H: Tensor, setting: str, names: str) -> Factor:
        asked = getattr(self.recipe, setting)
        factored = factor(H, asked, bool(self.recipe.act_order))
        if factored.damping is None:
            self.notices.append(f"{names}: no {setting} made the Hessian usable, so it was not used.")
        elif factored.damping != asked:
            self.notices.append(
                f"{names}: the Hessian was singular, so {setting} was raised from {asked:g} to {factored.damping:g}."
            )
        return factored


def finite(statistic: Tensor, what: str) -> Tensor:
    if not statistic.isfinite().all():
        raise NumericalError(
            f"{what} holds NaN or infinite values.",
            "If the model runs in float16, load it with dtype='bfloat16'. Otherwise check the layers before it.",
        )
    return statistic
