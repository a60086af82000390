"""A recipe says how to quantize. It knows no model: `pipeline.plan` fits it to one."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import MISSING, asdict, dataclass, field, fields
from fnmatch import fnmatchcase
from os import PathLike
from pathlib import Path
from typing import Any

from qworkbench.errors import SettingError, choices, real_number, whole_number
from qworkbench.files import read_json

RECIPE_VERSION = 1


@dataclass(frozen=True)
class Method:
    """A method's description, and the recipe settings that it reads, with their defaults."""

    summary: str
    calibrated: bool
    settings: Mapping[str, Any]


METHODS = {
    "corrected": Method(
        "GPTQ aimed at the original model's outputs, so each layer cancels the error before it",
        calibrated=True,
        settings={"act_order": True, "damping": 0.1, "ridge": 0.4},
    ),
    "gptq": Method(
        "Round column by column, and let later columns make up for the error",
        calibrated=True,
        settings={"act_order": True, "damping": 0.01},
    ),
    "rtn": Method("Round each weight to the nearest level; needs no calibration", False, {}),
}


@dataclass(frozen=True)
class Scheme:
    """How one layer is stored. A `group_size` of None means one scale for each output channel."""

    bits: int
    group_size: int | None
    symmetric: bool

    def groups(self, inputs: int) -> int:
        return inputs // (self.group_size or inputs)

    def stored_bits(self, outputs: int, inputs: int, scale_bits: int) -> int:
        """The size of a layer, with its scales and zero points."""
        per_group = scale_bits + (0 if self.symmetric else self.bits)
        return outputs * (inputs * self.bits + self.groups(inputs) * per_group)


class _RefusesUnknownSettings(type):
    """Answers a misspelt keyword with the nearest real one, where Python would only say TypeError."""

    def __call__(cls, *args: Any, **settings: Any) -> Any:
        _check_keys(settings, cls.__annotations__, "A recipe")
        return super().__call__(*args, **settings)


@dataclass(frozen=True, kw_only=True, repr=False)
class Recipe(metaclass=_RefusesUnknownSettings):
    """How to quantize a model.

    method: "corrected", "gptq" or "rtn".
    bits: 2 to 8.
    group_size: how many weights share a scale. "channel" (also -1 or None) gives each output channel
        one scale, and "auto" takes the largest of 128, 64 and 32 that fits the model.
    symmetric: False gives each group a zero point as well.
    skip: patterns of layers to leave in float, such as "down_proj" or "layers.0".
    overrides: {pattern: {"bits" | "group_size" | "symmetric": value}}. Later patterns win.
    act_order, damping, ridge: the solver's settings. None takes the method's own.
    """

    method: str = "corrected"
    bits: int = 4
    group_size: int | str | None = "auto"
    symmetric: bool = True
    skip: Sequence[str] = ()
    overrides: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, hash=False)
    act_order: bool | None = None
    damping: float | None = None
    ridge: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.method, str) or self.method not in METHODS:
            raise SettingError(f"There is no method {self.method!r}.", choices(self.method, METHODS))
        tidy = {name: _checked(name, getattr(self, name)) for name in _LAYER_SETTINGS}
        for name in _SOLVER_SETTINGS:
            if getattr(self, name) is None:
                continue
            if name not in METHODS[self.method].settings:
                raise SettingError(f"The method {self.method!r} has no use for {name}.", "Leave it out.")
            tidy[name] = _checked(name, getattr(self, name))
        tidy["skip"] = _checked_skip(self.skip)
        tidy["overrides"] = _checked_overrides(self.overrides)
        for name, value in tidy.items():
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        """The Python that makes this recipe, without the settings that are at their defaults."""
        shown = [
            f"{item.name}={getattr(self, item.name)!r}"
            for item in fields(self)
            if item.name == "bits" or getattr(self, item.name) != ({} if item.default is MISSING else item.default)
        ]
        return f"Recipe({', '.join(shown)})"

    def to_dict(self) -> dict[str, Any]:
        return {"version": RECIPE_VERSION, **asdict(self), "skip": list(self.skip)}

    def save(self, path: str | PathLike[str]) -> None:
        Path(path).write_text(json.dumps(self.to_dict(), indent=2) + "\n", encoding="utf-8")

    @classmethod
    def open(cls, path: str | PathLike[str]) -> "Recipe":
        """Read a JSON recipe, such as the `recipe.json` in a saved checkpoint."""
        settings = read_json(Path(path))
        if not isinstance(settings, dict):
            raise SettingError(f"{path} does not hold a recipe.", 'Write an object such as {"bits": 4}.')
        version = whole_number(f"The version in {path}", settings.pop("version", RECIPE_VERSION), 1)
        if version > RECIPE_VERSION:
            raise SettingError(
                f"{path} is a recipe of version {version}, and this release reads up to {RECIPE_VERSION}.",
                "Upgrade qworkbench.",
            )
        return cls(**settings)


NAMED_RECIPES: Mapping[str, Mapping[str, Any]] = {"default": {}}


def matches(pattern: str, name: str) -> bool:
    """Whether a glob matches a run of whole dotted components: "layers.1" is not in "layers.10.mlp"."""
    wanted, parts = pattern.split("."), name.split(".")
    starts = range(len(parts) - len(wanted) + 1)
    return any(all(map(fnmatchcase, parts[start:], wanted)) for start in starts)


_LAYER_SETTINGS = ("bits", "group_size", "symmetric")
_SOLVER_SETTINGS = ("act_order", "damping", "ridge")


def _check_keys(given: Iterable[str], known: Iterable[str], owner: str) -> None:
    for key in given:
        if key not in known:
            raise SettingError(f"{owner} has no setting {key!r}.", choices(key, known))


def _checked(name: str, value: Any) -> Any:
    if name == "bits":
        return whole_number(name, value, 2, 8)
    if name == "group_size":
        if value in ("channel", -1, None):  # -1 is how the GPTQ tools say it
            return "channel"
        try:
            return value if value == "auto" else whole_number(name, value, 2)
        except SettingError as error:
            raise SettingError(error.cause, 'Give a number such as 64, "channel" or "auto".') from None
    if name in ("symmetric", "act_order"):
        if not isinstance(value, bool):
            raise SettingError(f"{name} cannot be {value!r}.", "Give true or false, without quotes.")
        return value
    return real_number(name, value, 0)


def _checked_pattern(pattern: object) -> str:
    if not isinstance(pattern, str) or not all(pattern.split(".")):
        raise SettingError(f"{pattern!r} is not a layer pattern.", 'Write one like "down_proj" or "layers.0".')
    return pattern


def _checked_skip(skip: object) -> tuple[str, ...]:
    patterns = skip if isinstance(skip, Iterable) and not isinstance(skip, str | Mapping) else [skip]
    return tuple(_checked_pattern(pattern) for pattern in patterns)


def _checked_overrides(overrides: object) -> dict[str, dict[str, Any]]:
    if not isinstance(overrides, Mapping) or not all(isinstance(v, Mapping) for v in overrides.values()):
        raise SettingError(f"overrides cannot be {overrides!r}.", 'Write {"down_proj": {"bits": 8}}.')
    for pattern, settings in overrides.items():
        _check_keys(settings, _LAYER_SETTINGS, f"The override for {_checked_pattern(pattern)!r}")
    return {
        pattern: {name: _checked(name, value) for name, value in settings.items()}
        for pattern, settings in overrides.items()
    }
