"""Turn a recipe's "auto" and None into numbers for one model, and give each layer its scheme."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from qworkbench.grids.options import grid_options
from qworkbench.models.structure.blocks import Layer, Structure
from qworkbench.recipe import GRIDS, Recipe, Scheme, covered, matches
from qworkbench.recipe.stack import stack_settings

AUTO_GROUPS = (128, 64, 32)
AMPLE_TOKENS_PER_INPUT = 10
REGULARISER_POWERS = {"ridge": 2 / 3, "damping": 1 / 2}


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

    recipe = _regularised(recipe, tokens_per_input)
    overrides = {pattern: dict(settings) for pattern, settings in recipe.overrides.items()}
    for pattern, settings in overrides.items():
        if "group_size" in settings:
            members = [layer for layer in layers if matches(pattern, layer.name)]
            settings["group_size"] = group_size(recipe._layer_settings([settings]), members)
    own_size = [pattern for pattern, settings in overrides.items() if "group_size" in settings]
    others = [layer for layer in layers if not covered(layer.name, own_size)]
    unset = {name: value for name, value in stack_settings(recipe._stack).items() if getattr(recipe, name) is None}
    return replace(recipe, group_size=group_size(recipe._layer_settings([]), others), overrides=overrides, **unset)


def _regularised(recipe: Recipe, tokens_per_input: float) -> Recipe:
    """The corrected method fits the calibration text, so the less text there is, the less it is trusted."""
    if not recipe._corrects:
        return recipe
    shortfall, usual = max(1.0, AMPLE_TOKENS_PER_INPUT / tokens_per_input), stack_settings(recipe._stack)
    powers = {name: power for name, power in REGULARISER_POWERS.items() if getattr(recipe, name) is None}
    raised: dict[str, Any] = {name: round(usual[name] * shortfall**power, 2) for name, power in powers.items()}
    return replace(recipe, **raised)


def settings_of(recipe: Recipe, layer: Layer) -> dict[str, Any]:
    return recipe._layer_settings([own for pattern, own in recipe.overrides.items() if matches(pattern, layer.name)])


def scheme_of(recipe: Recipe, layer: Layer) -> Scheme:
    own = settings_of(recipe, layer)
    group_size = None if own["group_size"] == "channel" else own["group_size"]
    options = grid_options(own["grid_options"])
    float_zeros = "hqq" in (*recipe._stack.values(), options.fit) or options.float_zeros
    return Scheme(own["bits"], group_size, own["symmetric"], own["grid"], float_zeros)
