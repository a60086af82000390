"""Refuse the finer settings where the method would pass them over, or where they cannot both hold."""

from collections.abc import Mapping
from typing import Any

from qworkbench.core.errors import SettingError
from qworkbench.grids.options import GridOptions, check_codes, check_static, grid_options, rounding_options
from qworkbench.grids.scheme import GRIDS
from qworkbench.recipe.stack import CORRECTING

_FIND_THEIR_OWN_SCALES = (*CORRECTING, "clip", "descent", "autoround")


def refuse_idle_options(recipe: Any) -> None:
    methods = set(recipe._stack.values())
    for layer in recipe._kinds_of_layer:
        if layer["grid_options"]:
            _check_grid(grid_options(layer["grid_options"]), layer, methods)
        if layer["static_activations"] and layer["activations"] not in (None, "float"):
            check_static("activations", rounding_options("activations", layer["activations"]))
        if recipe.static_groups is False and GRIDS[layer["grid"]].group_size:
            raise SettingError(f"The groups of {layer['grid']!r} are static.", "Leave static_groups out.")
    if recipe.static_range and not any(layer["static_activations"] for layer in recipe._kinds_of_layer):
        raise SettingError("static_range is set, and static_activations is not.", "Add static_activations=True.")
    if recipe.propagate and (recipe._corrects or not recipe._calibrated):
        raise SettingError(f"The method {recipe.method!r} has no use for propagate.", "Leave it out.")
    if recipe.learn_clipping is False and recipe.learn_scales is False:
        raise SettingError("'omniquant' is left with nothing to learn.", "Learn the clipping, the scales or both.")
    if recipe.static_groups is False and "clip" in methods:
        raise SettingError("'clip' searches for the ranges of static groups.", "Leave out static_groups.")
    unusual = [*recipe._unpackable, *(["groups that follow act_order"] if recipe._scatters else [])]
    if unusual and (later := methods & {"descent", "autoround"}):
        raise SettingError(f"{min(later)!r} cannot work on {unusual[0]}.", "Leave one out.")
    if recipe.target_bits and (recipe.grid_options or unusual):
        raise SettingError("A budget is spent on ordinary grids.", "Leave out grid_options and static_groups.")


def _check_grid(options: GridOptions, layer: Mapping[str, Any], methods: set[str]) -> None:
    def refuse(cause: str, remedy: str) -> None:
        raise SettingError(f"grid_options cannot be {layer['grid_options']!r}: {cause}.", remedy)

    fits_zeros = options.fit == "hqq" or "hqq" in methods
    if own := methods & {*_FIND_THEIR_OWN_SCALES}:
        refuse(f"{min(own)!r} finds its own scales", "Use a method such as 'rtn', 'gptq' or 'awq'.")
    if GRIDS[layer["grid"]].group_size:
        refuse(f"the grid {layer['grid']!r} is fixed by its standard", "Leave them out.")
    if options.codes and layer["grid"] != "int":
        refuse("only integers have codes to choose among", "Leave codes out.")
    if options.codes and layer["bits"]:
        check_codes(options.codes, layer["bits"], layer["symmetric"])
    if (options.float_zeros or fits_zeros) and layer["symmetric"]:
        refuse("a symmetric grid has no zero points", "Set symmetric=False.")
    if options.fit == "mse" and "hqq" in methods:
        refuse("'hqq' fits the grid in its own way", "Leave one out.")
    if "hqq_" in layer["grid_options"] and not fits_zeros:
        refuse("nothing here is fitted by HQQ", "Use the method 'hqq', or add fit=hqq.")
    if options.float_columns and "gptq" not in methods:
        refuse("only 'gptq' leaves columns in float", "Use that method.")
    if options.down and layer["group_size"] != "channel":
        refuse("groups cannot run both ways", "Set group_size='channel'.")
    if options.down and methods - {"rtn", "hqq", "quarot", "smoothquant"}:
        refuse("only 'rtn' and 'hqq' take groups down the columns", "Use one of those.")
    if "omniquant" in methods and (options.via or options.fit != "minmax"):
        refuse("'omniquant' learns its ranges from the weights as they are", "Leave out fit and via.")
