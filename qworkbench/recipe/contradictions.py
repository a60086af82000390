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
    _check_budget(recipe)
    for grid, bits in ((recipe.head_grid, recipe.head_bits), (recipe.embedding_grid, recipe.embedding_bits)):
        if grid and not GRIDS[grid].gguf:
            raise SettingError(f"The head and the embeddings cannot be on {grid!r}.", "Give bits, or a grid of GGUF's.")
        if grid and bits != GRIDS[grid].bits:
            raise SettingError(f"The grid {grid!r} has {GRIDS[grid].bits} bits, not {bits}.", "Leave the bits out.")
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
    if recipe.head_method and not (recipe.head_bits or recipe.embedding_bits or recipe.sized):
        raise SettingError("head_method is set, and the head stays in float.", "Add head_bits=8.")
    idle = {"propagate": stack.solver.corrects or not recipe.calibrated, "max_tokens": not recipe.calibrated}
    if name := next((name for name, is_idle in idle.items() if is_idle and getattr(recipe, name)), None):
        raise SettingError(f"The method {recipe.method!r} has no use for {name}.", "Leave it out.")
    unusual = [*recipe.unpackable, *(["groups that follow act_order"] if recipe.scatters else [])]
    if unusual and (later := stack.having("revisits_codes")):
        raise SettingError(f"{min(later)!r} cannot work on {unusual[0]}.", "Leave one out.")
    if recipe.budgeted and (recipe.grid_options or unusual):
        raise SettingError("A budget is spent on ordinary grids.", "Leave out grid_options and static_groups.")


def _check_budget(recipe: "Recipe") -> None:
    ceilings = [name for name in ("size", "memory", "target_bits") if getattr(recipe, name)]
    if len(ceilings) > 1:
        raise SettingError(f"{' and '.join(ceilings)} each say how large the model is to be.", "Keep one of them.")
    if recipe.context and not recipe.memory:
        raise SettingError("context sizes the KV cache, which counts only towards memory.", "Add memory='8GB'.")
    if not recipe.sized and (recipe.runtime or recipe.format):
        raise SettingError(
            "A recipe's runtime and format say what its size is for, and it has none.",
            "Add size='4GB', or give them to study.plan and variant.save.",
        )
    if not recipe.sized and recipe.min_speed is not None:
        raise SettingError("min_speed is for a size, and there is none.", "Add size='4GB'.")
    if not ceilings and (recipe.widths or recipe.fused_alike is not None):
        raise SettingError("widths and fused_alike are for a budget, and there is none.", "Add target_bits or size.")
    if ceilings and recipe.bits:
        raise SettingError(f"{ceilings[0]} chooses each layer's bits, so bits cannot be set too.", "Leave one out.")
    if recipe.target_bits and (not GRIDS[recipe.grid].plain or not recipe.stack.solver.rounds):
        raise SettingError("target_bits chooses among integer widths.", "Leave it out, or round to grid='int'.")
    if recipe.sized and not GRIDS[recipe.grid].plain:
        raise SettingError(f"{ceilings[0]} chooses each layer's grid, so grid cannot be set too.", "Leave one out.")
    if recipe.sized and (not recipe.stack.solver.rounds or recipe.stack.having("fits_zeros")):
        raise SettingError(f"No runtime packs what {recipe.method!r} makes, so it fits no size.", "Use another method.")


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
