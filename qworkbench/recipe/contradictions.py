"""Refuse settings that cannot all hold, or that the methods would pass over."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from qworkbench.core.errors import SettingError
from qworkbench.grids import GRIDS
from qworkbench.grids.common.options import (
    ZERO_FIT,
    GridOptions,
    check_codes,
    check_static,
    grid_options,
    rounding_options,
)
from qworkbench.methods.common.stack import Stack
from qworkbench.recipe.layers import layer_contradiction

if TYPE_CHECKING:
    from qworkbench.recipe.recipe import Recipe


def refuse_contradictions(recipe: "Recipe") -> None:
    stack = recipe.stack
    if recipe.target_bits is None and (recipe.widths or recipe.fused_alike is not None):
        raise SettingError("widths and fused_alike are for a budget, and there is none.", "Add target_bits.")
    if recipe.target_bits and recipe.bits:
        raise SettingError("target_bits chooses each layer's bits, so bits cannot be set too.", "Leave one out.")
    if recipe.target_bits and (not GRIDS[recipe.grid].plain or not stack.solver.rounds):
        raise SettingError("target_bits chooses among integer widths.", "Leave it out, or round to grid='int'.")
    if recipe.static_activations and not recipe.activations:
        raise SettingError("static_activations is set, and activations is not.", "Add activations='int8'.")
    for layer in recipe.kinds_of_layer:
        if problem := layer_contradiction(layer, stack):
            raise SettingError(*problem)
        if layer["grid_options"]:
            _check_grid(grid_options(layer["grid_options"]), layer, stack)
        if layer["static_activations"] and layer["activations"]:
            check_static("activations", rounding_options("activations", layer["activations"]))
    for method in stack:
        method.check(recipe)
    if recipe.static_range and not any(layer["static_activations"] for layer in recipe.kinds_of_layer):
        raise SettingError("static_range is set, and static_activations is not.", "Add static_activations=True.")
    if recipe.head_method and not (recipe.head_bits or recipe.embedding_bits):
        raise SettingError("head_method is set, and the head stays in float.", "Add head_bits=8.")
    idle = {"propagate": stack.solver.corrects or not recipe.calibrated, "max_tokens": not recipe.calibrated}
    if name := next((name for name, is_idle in idle.items() if is_idle and getattr(recipe, name)), None):
        raise SettingError(f"The method {recipe.method!r} has no use for {name}.", "Leave it out.")
    unusual = [*recipe.unpackable, *(["groups that follow act_order"] if recipe.scatters else [])]
    if unusual and (later := stack.having("revisits_codes")):
        raise SettingError(f"{min(later)!r} cannot work on {unusual[0]}.", "Leave one out.")
    if recipe.target_bits and (recipe.grid_options or unusual):
        raise SettingError("A budget is spent on ordinary grids.", "Leave out grid_options and static_groups.")


def _check_grid(options: GridOptions, layer: Mapping[str, Any], stack: Stack) -> None:
    def refuse(cause: str, remedy: str) -> None:
        raise SettingError(f"grid_options cannot be {layer['grid_options']!r}: {cause}.", remedy)

    fits_zeros = stack.grid_options(layer["grid_options"]).fit == ZERO_FIT
    if own := stack.having("finds_scales"):
        refuse(f"{min(own)!r} finds its own scales", "Use a method such as 'rtn', 'gptq' or 'awq'.")
    if GRIDS[layer["grid"]].group_size:
        refuse(f"the grid {layer['grid']!r} is fixed by its standard", "Leave them out.")
    if options.codes and not GRIDS[layer["grid"]].plain:
        refuse("only integers have codes to choose among", "Leave codes out.")
    if options.codes and layer["bits"]:
        check_codes(options.codes, layer["bits"], layer["symmetric"])
    if (options.float_zeros or fits_zeros) and layer["symmetric"]:
        refuse("a symmetric grid has no zero points", "Set symmetric=False.")
    if options.fit == "mse" and (own := stack.having("fits_zeros")):
        refuse(f"{own[0]!r} fits the grid in its own way", "Leave one out.")
    if "hqq_" in layer["grid_options"] and not fits_zeros:
        refuse("nothing here is fitted by HQQ", "Use the method 'hqq', or add fit=hqq.")
    if options.float_columns and not stack.having("holds_columns"):
        refuse("only 'gptq' leaves columns in float", "Use that method.")
    if options.down and layer["group_size"] != "channel":
        refuse("groups cannot run both ways", "Set group_size='channel'.")
    if options.down and not all(method.groups_down for method in stack):
        refuse("only 'rtn' and 'hqq' take groups down the columns", "Use one of those.")
