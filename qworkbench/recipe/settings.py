"""What each of a recipe's settings may be."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from qworkbench.core.errors import SettingError, choices, real_number, whole_number
from qworkbench.grids.options import STATIC_RANGES, grid_options, rounding_options, spelt
from qworkbench.grids.scheme import GRIDS
from qworkbench.models.structure.patterns import checked_pattern

LAYER_SETTINGS = ("grid", "bits", "group_size", "symmetric", "grid_options", "activations", "static_activations")
ROUNDINGS = ("int8", "int4", "fp8")
CHOICES = {
    "grid": tuple(GRIDS),
    "static_range": STATIC_RANGES,
    "propagate": ("all", "between_blocks", "within_blocks", "none"),
    "rotation": ("hadamard", "random"),
    "awq_scales": ("activations", "both", "none"),
    "awq_clip": ("clamp", "range", "none"),
}


def checked(name: str, value: Any) -> Any:
    """The value in its one spelling, or an error that names the setting."""
    if name in ("awq_scales", "awq_clip") and is_file(value):
        return str(value)
    return _one_of(name, value) if name in CHOICES else _CHECKS[name](name, value)


def is_file(value: object) -> bool:
    """AWQ's two settings may each name a file of what an earlier job found."""
    return str(value).endswith(".safetensors")


def check_keys(given: Iterable[str], known: Iterable[str], owner: str) -> None:
    for key in given:
        if key not in known:
            raise SettingError(f"{owner} has no setting {key!r}.", choices(key, known))


def _one_of(name: str, value: Any) -> str:
    value = value.strip().lower() if isinstance(value, str) else value  # llama.cpp writes Q4_K
    if value not in CHOICES[name]:
        raise SettingError(f"{name} cannot be {value!r}.", choices(value, CHOICES[name]))
    return value


def _switch(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise SettingError(f"{name} cannot be {value!r}.", "Give true or false, without quotes.")
    return value


def _group_size(name: str, value: Any) -> int | str:
    if value in ("channel", -1, None):  # -1 is how the GPTQ tools say it
        return "channel"
    try:
        return value if value == "auto" else whole_number(name, value, 2)
    except SettingError as error:
        raise SettingError(error.cause, 'Give a number such as 64, "channel" or "auto".') from None


def _options(name: str, value: Any) -> str:
    if not isinstance(value, str):
        example = "rows=all+fit=mse" if name == "grid_options" else "int8+asymmetric"
        raise SettingError(f"{name} cannot be {value!r}.", f'Give words joined by +, as in "{example}".')
    if name == "grid_options":
        return spelt(grid_options(value))
    return value if (name, value) == ("activations", "float") else spelt(rounding_options(name, value))


def _skip(name: str, value: Any) -> tuple[str, ...]:
    patterns = value if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]
    return tuple(checked_pattern(pattern) for pattern in patterns)


def _widths(name: str, value: Any) -> tuple[int, ...]:
    if not isinstance(value, list | tuple | set | range) or not value:
        raise SettingError(f"widths cannot be {value!r}.", "Give a list such as [4, 8].")
    return tuple(sorted({whole_number("A width", bits, 2, 8) for bits in value}))


def _overrides(name: str, value: Any) -> dict[str, dict[str, Any]]:
    if not isinstance(value, Mapping) or not all(isinstance(each, Mapping) for each in value.values()):
        raise SettingError(f"overrides cannot be {value!r}.", 'Write {"down_proj": {"bits": 8}}.')
    for pattern, settings in value.items():
        check_keys(settings, LAYER_SETTINGS, f"The override for {checked_pattern(pattern)!r}")
    return {
        pattern: {key: checked(key, setting) for key, setting in settings.items()}
        for pattern, settings in value.items()
    }


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(["bits", "head_bits", "embedding_bits"], partial(whole_number, least=2, most=8)),
    "group_size": _group_size,
    "target_bits": partial(real_number, least=2, most=16),
    "widths": _widths,
    "fused_alike": _switch,
    "skip": _skip,
    "overrides": _overrides,
    "smoothing": partial(real_number, least=0, most=1),
    "own_tokens": partial(whole_number, least=0),
    "seed": partial(whole_number, least=0, most=2**63 - 1),
    **dict.fromkeys(["symmetric", "act_order", "online_rotations", "learn_scales", "static_activations"], _switch),
    **dict.fromkeys(["static_groups", "scale_shared_values", "mirrored_clip"], _switch),
    **dict.fromkeys(["learn_clipping", "augmented_loss"], _switch),
    **dict.fromkeys(["grid_options", "activations", "kv_cache"], _options),
    **dict.fromkeys(["scale_rate", "weight_decay"], partial(real_number, least=0)),
    **dict.fromkeys(["damping", "ridge", "output_damping", "learning_rate"], partial(real_number, least=0)),
    **dict.fromkeys(["max_tokens", "sweeps", "steps"], partial(whole_number, least=1)),
}
