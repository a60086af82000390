"""What each of a recipe's settings may be."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from qworkbench.core.errors import SettingError, byte_count, choices, one_of, real_number, switch, whole_number
from qworkbench.grids import GRIDS
from qworkbench.grids.common.options import STATIC_RANGES, grid_options, rounding_options, spelt
from qworkbench.methods.common.method import METHODS
from qworkbench.methods.common.stack import Stack
from qworkbench.models.structure.patterns import checked_pattern
from qworkbench.recipe.presets import ALIASES, PRESETS

LAYER_SETTINGS = ("grid", "bits", "group_size", "symmetric", "grid_options", "activations", "static_activations")
ROUNDINGS = ("int8", "int4", "fp8")


def checked(name: str, value: Any) -> Any:
    """The value in its one spelling, or an error that names the setting."""
    return _CHECKS[name](name, value)


def check_keys(given: Iterable[str], known: Iterable[str], owner: str) -> None:
    for key in given:
        if key not in known:
            raise SettingError(f"{owner} has no setting {key!r}.", choices(key, known))


def one_layer_stack(name: str, value: Any) -> str:
    stack = Stack(value)
    if others := [method.name for method in stack if not method.local]:
        local = ", ".join(method.name for method in METHODS.values() if method.local)
        raise SettingError(
            f"{others[0]!r} needs more than one layer, so it cannot be {name}.",
            f"Choose from {local}, or stack them, as in 'clip+gptq'.",
        )
    return stack.name


def _head_method(name: str, value: Any) -> str:
    stack = Stack(one_layer_stack("the head's method", value))
    if unfit := stack.having("transforms") or stack.having("fits_zeros"):
        raise SettingError(f"{unfit[0]!r} cannot be the head's method.", "Use another, such as 'clip+gptq'.")
    return stack.name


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


def _amount(name: str, value: Any) -> int | str:
    """With its unit, it stays as the user put it."""
    count, words = byte_count(name, value), "".join(str(value).upper().split()).removesuffix("YTES").removesuffix("B")
    return f"{words.replace('I', 'i').replace('K', 'k')}B" if words[-1].isalpha() else count


def _size(name: str, value: Any) -> int | str:
    if not (isinstance(value, str) and value.strip()[:1].isalpha()):
        return _amount(name, value)
    preset = value.strip().upper().replace("-", "_")
    if (preset := ALIASES.get(preset, preset)) not in PRESETS:
        raise SettingError(
            f"size cannot be {value!r}.", f"Give bytes, as in '90MB', or a preset. {choices(preset, PRESETS)}"
        )
    return preset


def _name(name: str, value: Any) -> str:
    """Of a runtime or a format. The plan knows which there are."""
    if not isinstance(value, str):
        raise SettingError(f"{name} cannot be {value!r}.", "Give its name.")
    return value.strip().lower()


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
    "size": _size,
    "memory": _amount,
    "min_speed": partial(real_number, least=0, most=2),
    **dict.fromkeys(["runtime", "format"], _name),
    "widths": _widths,
    "skip": _skip,
    "overrides": _overrides,
    "head_method": _head_method,
    **dict.fromkeys(["grid", "head_grid", "embedding_grid"], partial(one_of, known=GRIDS)),
    "static_range": partial(one_of, known=STATIC_RANGES),
    "propagate": partial(one_of, known=("all", "between_blocks", "within_blocks", "none")),
    **dict.fromkeys(["symmetric", "static_activations", "fused_alike"], switch),
    **dict.fromkeys(["grid_options", "activations", "kv_cache"], _options),
    **dict.fromkeys(["max_tokens", "context"], partial(whole_number, least=1)),
}
