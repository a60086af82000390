"""ipex-llm's names for grids, as recipes. It rounds to nearest as it loads, and quantizes the head too."""

from collections.abc import Mapping
from typing import Any

from qworkbench.core.errors import SettingError, choices
from qworkbench.recipe import Recipe

FLOATS = {"fp16": "float16", "bf16": "bfloat16"}
GRIDS: Mapping[str, Mapping[str, Any]] = {
    "sym_int4": {"bits": 4, "group_size": 64},
    "asym_int4": {"bits": 4, "group_size": 64, "symmetric": False},
    "sym_int5": {"bits": 5, "group_size": 32},
    "asym_int5": {"grid": "q5_1", "bits": 5},
    "sym_int8": {"bits": 8, "group_size": 64},
    "nf4": {"grid": "nf4", "bits": 4, "group_size": 64},
    "fp4": {"grid": "fp4", "bits": 4, "group_size": 64},
    "fp8": {"grid": "fp8_e5m2", "bits": 8},
    "fp8_e5m2": {"grid": "fp8_e5m2", "bits": 8},
    "fp8_e4m3": {"grid": "fp8", "bits": 8},
    **{f"q{bits}_k": {"grid": f"q{bits}_k", "bits": bits} for bits in (2, 4, 5, 6)},
    **{f"gguf_{grid}": {"grid": grid, "bits": 2} for grid in ("iq2_xxs", "iq2_xs")},
}


def recipe_for(low_bit: object) -> Recipe | None:
    """None for a name that only chooses a float dtype."""
    if not isinstance(low_bit, str) or low_bit not in {**GRIDS, **FLOATS}:
        raise SettingError(f"low_bit cannot be {low_bit!r}.", choices(low_bit, [*GRIDS, *FLOATS]))
    if (grid := GRIDS.get(low_bit)) is None:
        return None
    return Recipe(method="rtn", head_bits=8 if grid["bits"] == 2 else grid["bits"], **grid)  # 2 would ruin a head
