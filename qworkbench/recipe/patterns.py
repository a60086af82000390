"""Patterns that pick layers, for skips and overrides."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import lru_cache

from qworkbench.errors import SettingError


@lru_cache(maxsize=2**16)  # a budget makes a pattern for most layers, and a plan tries each on all
def matches(pattern: str, name: str) -> bool:
    """Whether a glob matches a run of whole dotted components: "layers.1" is not in "layers.10.mlp"."""
    wanted, parts = pattern.split("."), name.split(".")
    starts = range(len(parts) - len(wanted) + 1)
    return any(all(map(fnmatchcase, parts[start:], wanted)) for start in starts)


def covered(name: str, patterns: Iterable[str]) -> bool:
    return any(matches(pattern, name) for pattern in patterns)


def checked_pattern(pattern: object) -> str:
    if not isinstance(pattern, str) or not all(pattern.split(".")):
        raise SettingError(f"{pattern!r} is not a layer pattern.", 'Write one like "down_proj" or "layers.0".')
    return pattern
