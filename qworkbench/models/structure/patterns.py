"""Patterns that pick layers, for skips and overrides."""

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from qworkbench.core.errors import SettingError, choices, some


def matches(pattern: str, name: str) -> bool:
    """Whether a glob matches a run of whole dotted components: "layers.1" is not in "layers.10.mlp"."""
    if not ("*" in pattern or "?" in pattern or "[" in pattern):  # a size makes such a pattern for most layers
        return f".{pattern}." in f".{name}."
    if re.split(r"[*?[]", pattern)[0] not in name:  # and one with a star for each stack of experts
        return False
    wanted, parts = pattern.split("."), name.split(".")
    starts = range(len(parts) - len(wanted) + 1)
    return any(all(map(fnmatchcase, parts[start:], wanted)) for start in starts)


def covered(name: str, patterns: Iterable[str]) -> bool:
    return any(matches(pattern, name) for pattern in patterns)


def checked_pattern(pattern: object) -> str:
    if not isinstance(pattern, str) or not all(pattern.split(".")):
        raise SettingError(f"{pattern!r} is not a layer pattern.", 'Write one like "down_proj" or "layers.0".')
    return pattern


def one_layer(pattern: object, names: Collection[str]) -> str:
    """The one name that a name or a pattern stands for."""
    found = [name for name in names if matches(str(pattern), name)]
    if not found:
        raise SettingError(f"There is no layer {pattern!r}.", choices(pattern, names))
    if len(found) > 1:
        raise SettingError(f"{pattern!r} matches {len(found)} layers.", f"Name one: {some(found)}.")
    return found[0]
