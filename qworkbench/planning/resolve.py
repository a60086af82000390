"""Turn a recipe's "auto" and None into numbers for one model, and give each layer its scheme."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from qworkbench.grids import GRIDS
from qworkbench.grids.common.options import ZERO_FIT
from qworkbench.grids.common.scheme import Scheme
from qworkbench.methods.common.problem import LayerSolver
from qworkbench.methods.common.ranges import Fit
from qworkbench.models.structure.blocks import Layer, Structure
from qworkbench.models.structure.patterns import covered, matches
from qworkbench.recipe import Recipe

AUTO_GROUPS = (128, 64, 32)


def kept_layers(recipe: Recipe, structure: Structure) -> list[Layer]:
    """Those that the recipe does not skip."""
    return [layer for layer in structure.layers.values() if not covered(layer.name, recipe.skip)]


def resolved(recipe: Recipe, layers: list[Layer], tokens_per_input: float) -> Recipe:
    """Spell out what "auto" and None stand for, so that the saved recipe means the same for ever."""

    def group_size(settings: Mapping[str, Any], members: list[Layer]) -> int | str:
        if settings["group_size"] != "auto":
            return settings["group_size"]
        fitting = (g for g in AUTO_GROUPS if all(layer.inputs % g == 0 for layer in members))
        all_wide = all(settings_of(recipe, layer)["bits"] == 8 for layer in members)  # 8 bits gain little from groups
        return GRIDS[settings["grid"]].group_size or ("channel" if all_wide else next(fitting, "channel"))

    overrides = {pattern: dict(settings) for pattern, settings in recipe.overrides.items()}
    for pattern, settings in overrides.items():
        if "group_size" in settings:
            members = [layer for layer in layers if matches(pattern, layer.name)]
            settings["group_size"] = group_size(recipe.layer_settings([settings]), members)
    own_size = [pattern for pattern, settings in overrides.items() if "group_size" in settings]
    others = [layer for layer in layers if not covered(layer.name, own_size)]
    automatic = {name: value for method in recipe.stack for name, value in method.automatic(tokens_per_input).items()}
    spelt_out = recipe.stack.values | automatic | dict(recipe.method_settings)
    return replace(
        recipe, group_size=group_size(recipe.layer_settings([]), others), overrides=overrides, method_settings=spelt_out
    )


def settings_of(recipe: Recipe, layer: Layer) -> dict[str, Any]:
    return recipe.layer_settings([own for pattern, own in recipe.overrides.items() if matches(pattern, layer.name)])


def scheme_of(recipe: Recipe, layer: Layer) -> Scheme:
    own = settings_of(recipe, layer)
    group_size = None if own["group_size"] == "channel" else own["group_size"]
    options = recipe.stack.grid_options(own["grid_options"])
    float_zeros = options.fit == ZERO_FIT or options.float_zeros
    return Scheme(own["bits"], group_size, own["symmetric"], own["grid"], float_zeros)


def fit_of(recipe: Recipe, layer: Layer, scheme: Scheme, dtype: torch.dtype) -> Fit:
    return Fit(scheme, dtype, recipe.stack.grid_options(settings_of(recipe, layer)["grid_options"]))


def solver_of(recipe: Recipe, dtype: torch.dtype, function: Any = None) -> LayerSolver:
    return LayerSolver(
        recipe.stack, lambda layer, scheme: fit_of(recipe, layer, scheme, dtype), function, recipe.unpackable
    )
