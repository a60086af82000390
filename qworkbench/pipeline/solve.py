"""Hand one stage's weights and statistics to the recipe's methods, and note any fallback."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qworkbench.core.errors import NumericalError, SettingError
from qworkbench.grids.options import grid_options
from qworkbench.grids.qparams import QParams, QuantizedWeight, min_max_grid
from qworkbench.grids.scales import full_range_grid, search_grid
from qworkbench.methods import awq, corrected
from qworkbench.methods.common.awq_files import read_finding
from qworkbench.methods.common.hessian import Factor, damped, factor
from qworkbench.methods.common.ranges import Fit
from qworkbench.methods.common.row_shards import by_rows
from qworkbench.methods.descent import descend
from qworkbench.methods.gptq import gptq, gptq_by_groups, side_by_side
from qworkbench.methods.guided import solve_in_parts
from qworkbench.methods.own import OwnSolver, solve_with
from qworkbench.models.structure.blocks import Layer
from qworkbench.pipeline.targets import CrossTerm
from qworkbench.planning.resolve import settings_of
from qworkbench.recipe import Recipe, Scheme
from qworkbench.recipe.settings import is_file


@dataclass(frozen=True)
class Statistics:
    """What calibration showed of one stage.

    Correcting methods have a `cross_term`, and "guided" has `curvatures` too. Experts have neither, since the original may
    have sent them other tokens.
    """

    H: Tensor
    cross_term: CrossTerm | None
    curvatures: Mapping[Layer, Tensor]


@dataclass(frozen=True)
class Unpacked:
    """Weights that no packed layer holds: some are left in float, or their groups run down the columns."""

    values: Tensor

    def dequantize(self) -> Tensor:
        return self.values

    def split(self, rows: list[int]) -> list["Unpacked"]:
        return [Unpacked(part) for part in self.values.split(rows)]


Rounded = QuantizedWeight | Unpacked


def fit_of(recipe: Recipe, layer: Layer, scheme: Scheme, dtype: torch.dtype) -> Fit:
    options = grid_options(settings_of(recipe, layer)["grid_options"])
    return Fit(scheme, dtype, replace(options, fit="hqq") if "hqq" in recipe._stack.values() else options)


class Solver:
    def __init__(self, recipe: Recipe, scale_dtype: torch.dtype, own: OwnSolver | None = None) -> None:
        self._own = own
        self.recipe = recipe
        self.scale_dtype = scale_dtype
        self.notices = [f"Simulated: with {why}, the rounded weights are held as floats." for why in recipe._unpackable]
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
    ) -> dict[Layer, Rounded]:
        """Layers with one input and one scheme are stacked: the loop over columns then runs once for all."""
        stacks: dict[tuple[Fit, Layer | None], list[Layer]] = {}
        for layer, W in weights.items():
            if not W.isfinite().all():
                raise NumericalError(
                    f"The weights of {layer.name} hold NaN or infinite values.",
                    "The original model is damaged: fetch it again.",
                )
            fit = fit_of(self.recipe, layer, schemes[layer.name], self.scale_dtype)
            stacks.setdefault((fit, None if fit.is_plain else layer), []).append(layer)
        solved: dict[Layer, Rounded] = {}
        for (fit, _), layers in stacks.items():
            W, rows = (torch.cat([each[layer] for layer in layers]) for each in (weights, clippable))
            stacked = self._solve(fit.prepared(W), rows, fit, statistics, layers)
            if self.recipe._unpackable:
                stacked = Unpacked(stacked.dequantize().to(self.scale_dtype).float())
            solved |= zip(layers, stacked.split([layer.outputs for layer in layers]), strict=True)
        return solved

    def _solve(
        self, W: Tensor, clippable: Tensor, fit: Fit, statistics: Statistics | None, layers: list[Layer]
    ) -> Rounded:
        names, scheme = ", ".join(layer.name for layer in layers), fit.scheme
        if fit.options.down:
            return _down_the_columns(W, fit, names)
        if statistics is None:
            W, grid = self._clipped(W, None, clippable, fit, layers)
            return grid.round(W)
        H = finite(statistics.H, f"The calibration input of {names}")
        if not H.any():
            self.notices.append(f"{names}: calibration gave no input, so the weights were rounded to nearest.")
            return self._plain_grid(W, fit).round(W)
        if not self.recipe._corrects:
            return self._imitate(W, H, clippable, fit, layers)

        if statistics.cross_term:
            G = finite(statistics.cross_term.total(W, H), f"The original model's output at {names}")
            W = corrected.move_weights(W, G, self._factor(H, "ridge", names))
        factored = self._factor(H, "damping", names)
        unit = min_max_grid(W, scheme, self.scale_dtype).unit

        def solve_rows(aim: Tensor) -> QuantizedWeight:
            return self._descend(aim, H, corrected.solve(aim, H, factored, scheme, self.scale_dtype, unit))

        def solve(aim: Tensor) -> QuantizedWeight:
            return by_rows(len(aim), lambda rows: solve_rows(aim[rows]))

        if any(layer not in statistics.curvatures for layer in layers):
            return solve(W)
        curvatures = [statistics.curvatures[layer] for layer in layers]
        return solve_in_parts(W, curvatures, self.recipe.output_damping or 0, solve)

    def _imitate(self, W: Tensor, H: Tensor, clippable: Tensor, fit: Fit, layers: list[Layer]) -> Rounded:
        """The methods that copy the layer as it is, whatever has happened to its input."""
        names, floats = ", ".join(layer.name for layer in layers), fit.options.float_columns
        if floats >= len(H):
            raise SettingError(f"float_columns is {floats}, and {names} has {len(H)} inputs.", "Give fewer.")
        factored = self._factor(H, "damping", names, floats) if "gptq" in self._methods else None
        if "clip" in self._methods:
            importance = damped(H, 0.01).diagonal() if factored is None else factored.importance
            grid = search_grid(W, importance, fit.scheme, self.scale_dtype)
        else:
            W, grid = self._clipped(W, H, clippable, fit, layers)
        if self._own:
            return self._descend(W, H, solve_with(self._own, W, H, grid, names))
        if factored and (floats or (self.recipe.static_groups is False and fit.scheme.group_size)):
            values, groups = gptq_by_groups(W, factored, fit)
            return Unpacked(values) if floats else self._descend(W, H, side_by_side(groups, fit, factored.order))
        nearest = grid.round(W)

        def solve_rows(rows: slice) -> QuantizedWeight:
            own = nearest.rows(rows)
            return self._descend(W[rows], H, own if factored is None else gptq(W[rows], factored, own.grid))

        return by_rows(len(W), solve_rows)

    def _clipped(
        self, W: Tensor, H: Tensor | None, clippable: Tensor, fit: Fit, layers: list[Layer]
    ) -> tuple[Tensor, QParams]:
        """The weights to round and their grid, after any clipping by AWQ."""
        clamps, mirrored = self.recipe.awq_clip == "clamp", bool(self.recipe.mirrored_clip)
        if is_file(self.recipe.awq_clip):
            parts = []
            for layer in layers:
                shape = (2, layer.outputs, fit.scheme.groups(layer.inputs))
                saved = read_finding(str(self.recipe.awq_clip), "clips", layer.name, shape)
                if saved is None:
                    self.notices.append(f"{self.recipe.awq_clip} has nothing for {layer.name}, so it was not clipped.")
                parts.append(W.new_ones(shape) if saved is None else saved.to(W))
            ratios = torch.cat(parts, 1)
        elif H is None or not self._awq_clips:
            return W, self._plain_grid(W, fit)
        elif fit.is_plain and not mirrored:
            grid = awq.clipped_grid(W, H, self._plain_grid(W, fit), clippable)
            return awq.clamped(W, grid) if clamps else W, grid
        else:
            ratios = awq.search_clips(W, H, fit, clippable, mirrored)
        cut = awq.clipped(W, fit, ratios)
        return cut if clamps else W, self._plain_grid(cut, fit)

    def _descend(self, W: Tensor, H: Tensor, weight: QuantizedWeight) -> QuantizedWeight:
        if not self.recipe.sweeps:
            return weight
        # Descent divides by H_jj, which is 0 for a silent channel unless there is some damping.
        return descend(W, damped(H, max(self.recipe.damping or 0, 1e-6)), weight, self.recipe.sweeps)

    def _plain_grid(self, W: Tensor, fit: Fit) -> QParams:
        """The grid that needs no calibration."""
        return full_range_grid(W, fit.scheme, self.scale_dtype) if "autoround" in self._methods else fit(W)

    def _factor(self, H: Tensor, setting: str, names: str, held_back: int = 0) -> Factor:
        asked = getattr(self.recipe, setting)
        factored = factor(H, asked, bool(self.recipe.act_order), held_back)
        if factored.damping is None:
            self.notices.append(f"{names}: no {setting} made the Hessian usable, so it was not used.")
        elif factored.damping != asked:
            self.notices.append(
                f"{names}: the Hessian was singular, so {setting} was raised from {asked:g} to {factored.damping:g}."
            )
        return factored


def _down_the_columns(W: Tensor, fit: Fit, name: str) -> Unpacked:
    size = min(fit.options.down, len(W)) if isinstance(fit.options.down, int) else len(W)
    if len(W) % size:
        raise SettingError(
            f"Groups of {size} do not divide the {len(W)} outputs of {name}.", "Choose a size that does."
        )
    columns = W.T.contiguous()
    return Unpacked(replace(fit, scheme=replace(fit.scheme, group_size=size))(columns).round(columns).dequantize().T)


def finite(statistic: Tensor, what: str) -> Tensor:
    if not statistic.isfinite().all():
        raise NumericalError(
            f"{what} holds NaN or infinite values.",
            "If the model runs in float16, load it with dtype='bfloat16'. Otherwise check the layers before it.",
        )
    return statistic
