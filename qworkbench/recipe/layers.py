"""One layer's settings: what overrides make of the recipe's, and whether they can all hold."""

from collections.abc import Mapping, Sequence
from typing import Any

from qworkbench.grids import GRIDS
from qworkbench.methods.common.stack import Stack


def symmetric_by_default(grid: str, stack: Stack) -> bool:
    return not stack.having("fits_zeros") if GRIDS[grid].plain else not GRIDS[grid].offsets


def overridden(settings: Mapping[str, Any], overrides: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """A change of grid brings what that grid fixes. Activations that stay in float are None."""
    settings = dict(settings)
    for override in overrides:
        if "grid" in override and not (kind := GRIDS[override["grid"]]).plain:
            settings |= {"bits": kind.bits, "symmetric": not kind.offsets}
            settings["group_size"] = kind.group_size or settings["group_size"]
        settings |= override
    return settings | ({"activations": None} if settings["activations"] == "float" else {})


def layer_contradiction(layer: Mapping[str, Any], stack: Stack) -> tuple[str, str] | None:
    """The cause and the remedy, if one layer's settings cannot all hold."""
    name, kind = layer["grid"], GRIDS[layer["grid"]]
    if kind.bits and layer["bits"] != kind.bits:
        return f"The grid {name!r} has {kind.bits} bits, not {layer['bits']}.", "Leave bits out, or use grid='int'."
    if kind.group_size and layer["group_size"] not in (kind.group_size, "auto"):
        return f"The grid {name!r} has groups of {kind.group_size}.", "Leave group_size out."
    if (fitting := stack.having("fits_zeros")) and (layer["symmetric"] or not kind.plain):
        return f"{fitting[0]!r} fits the zero points of an asymmetric integer grid.", "Leave out symmetric and grid."
    if not kind.plain and layer["symmetric"] == kind.offsets:
        return f"The grid {name!r} has {'offsets' if kind.offsets else 'no zero points'}.", "Leave symmetric out."
    return None
