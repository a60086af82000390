"""The recipe itself: frozen, checked when it is made, and saved as JSON."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qworkbench.core.errors import SettingError, choices, whole_number
from qworkbench.core.files import expanded, read_config, write_text
from qworkbench.core.record import stored
from qworkbench.grids import GRIDS
from qworkbench.grids.common.options import grid_options, rounding_options
from qworkbench.methods.common.stack import Stack, method_settings
from qworkbench.recipe.contradictions import refuse_contradictions
from qworkbench.recipe.layers import overridden, symmetric_by_default
from qworkbench.recipe.settings import LAYER_SETTINGS, check_keys, checked

RECIPE_VERSION = 1
CEILINGS = ("target_bits", "size", "memory")
SIZE_SETTINGS = ("context", "runtime", "format", "min_speed")
BUDGET_SETTINGS = (*CEILINGS, *SIZE_SETTINGS, "widths", "fused_alike")
TABLE_SETTINGS = {"head_grid": "head_bits", "embedding_grid": "embedding_bits"}
LISTED_OVERRIDES = 12
WIDTHS = (2, 3, 4, 5, 6, 8)
_IDLE = {"grid_options": "", "activations": "float", "static_range": "max", "propagate": "all"}  # the same as None
NAMED_RECIPES: Mapping[str, Mapping[str, Any]] = {
    "fast": {"max_tokens": 2048},
    "default": {},
    "best": {"method": "guided+descent", "own_tokens": 24576, "sweeps": 1},
}


class _TakesMethodSettings(type):
    """The methods' own settings are keywords like any other. A misspelt one is answered with the nearest real one."""

    def __call__(cls, *args: Any, **given: Any) -> Any:
        check_keys(given, [*cls.__annotations__, *method_settings()], "A recipe")
        own = {name: given.pop(name) for name in given.keys() - cls.__annotations__.keys()}
        return super().__call__(*args, **given | {"method_settings": {**given.get("method_settings", {}), **own}})


@stored("recipe")
@dataclass(frozen=True, kw_only=True, repr=False)
class Recipe(metaclass=_TakesMethodSettings):
    """How to quantize a model. docs/methods.md explains the methods and their settings.

    size: a ceiling on the bytes of the weight files, such as "90MB"; or "Q4_K_M", for that of llama-quantize's file.
        Every tensor then gets the grid that serves best, among those that the `runtime` loads.
    memory: in place of size, such as "8GB": room for the weights, and for the KV cache of `context` tokens.
    runtime, format: what a size is for. By default llama.cpp, or transformers for a model that GGUF does not hold.
    min_speed: in llama.cpp on a CPU, as a share of that of the preset of this size. By default 0.9; 0 is no limit.
    method: a name such as "gptq", or a stack such as "quarot+gptq+descent".
    grid: "int", or another of `GRIDS`, such as "nf4" or "fp8".
    bits: 2 to 8. By default 4, or the grid's own.
    target_bits: in place of bits, a ceiling on the bits per weight, scales included. Each layer then gets the one of
        `widths` that serves best, unless an override pins it. With `fused_alike`, layers that share an input share one.
    group_size: how many weights share a scale. "channel" (also -1 or None) gives each output channel
        one scale, and "auto" takes the grid's own, or the largest of 128, 64 and 32 that fits the model.
    symmetric: False gives each group a zero point as well. By default True, except with "hqq".
    grid_options: finer points of the grid, as words joined by "+", such as "rows=all+fit=mse".
    skip: patterns of layers to leave in float, such as "down_proj" or "layers.0".
    overrides: {pattern: {setting: value}}, for the settings of the grid and of activations. Later patterns win.
    head_bits, embedding_bits: quantize those too, to symmetric integers. If they are tied, either sets both.
    head_grid, embedding_grid: in place of those, one of GGUF's grids, such as "q5_k".
    head_method: what solves the head: any stack that needs only one layer. By default "clip+gptq".
    activations, kv_cache: such as "int8", "fp8" or "int4+asymmetric", to simulate rounding those as well.
    static_activations: one calibrated scale for each layer's input, in place of one for each token.
    static_range: how that is calibrated: "max" (the default), "mean", "moving" or "mse".
    propagate: which earlier rounding a layer's calibration input has been through: "all" (the default), that
        "between_blocks", that "within_blocks", or "none".
    max_tokens: use no more of the calibration than this.

    Any other keyword, such as `damping`, is a setting of one of the methods. None takes that method's default.
    """

    size: int | str | None = None
    memory: int | str | None = None
    context: int | None = None
    runtime: str | None = None
    format: str | None = None
    min_speed: float | None = None
    method: str = "corrected"
    grid: str = "int"
    bits: int | None = None
    target_bits: float | None = None
    widths: Sequence[int] | None = None
    fused_alike: bool | None = None
    group_size: int | str | None = "auto"
    symmetric: bool | None = None
    grid_options: str | None = None
    skip: Sequence[str] = ()
    overrides: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, hash=False)
    head_bits: int | None = None
    embedding_bits: int | None = None
    head_grid: str | None = None
    embedding_grid: str | None = None
    head_method: str | None = None
    activations: str | None = None
    static_activations: bool = False
    static_range: str | None = None
    kv_cache: str | None = None
    propagate: str | None = None
    max_tokens: int | None = None
    method_settings: Mapping[str, Any] = field(default_factory=dict, hash=False)

    if TYPE_CHECKING:  # the methods' settings are not known until they are registered

        def __init__(self, **settings: Any) -> None: ...

    def __post_init__(self) -> None:
        stack, given = Stack(self.method), {k: v for k, v in self.method_settings.items() if v is not None}
        if idle := sorted(given.keys() - stack.settings.keys()):
            raise SettingError(f"The method {stack.name!r} has no use for {idle[0]}.", "Leave it out.")
        given = {name: each.checked(name, given[name]) for name, each in stack.settings.items() if name in given}
        tidy: dict[str, Any] = {"method": stack.name, "method_settings": given}
        for item in fields(self):
            value = getattr(self, item.name)
            if item.name not in tidy and not (value is None and item.default is None):
                tidy[item.name] = checked(item.name, value)
        if tidy.keys().isdisjoint(CEILINGS):
            tidy.setdefault("bits", GRIDS[tidy["grid"]].bits or 4)
        for grid in tidy.keys() & TABLE_SETTINGS:
            tidy.setdefault(TABLE_SETTINGS[grid], GRIDS[tidy[grid]].bits)
        tidy.setdefault("symmetric", symmetric_by_default(tidy["grid"], stack))
        tidy |= {name: None for name, idle in _IDLE.items() if tidy.get(name) == idle}
        for name, value in tidy.items():
            object.__setattr__(self, name, value)
        refuse_contradictions(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in method_settings():
            raise AttributeError(f"A recipe has no setting {name!r}")
        return self.method_settings.get(name)

    @cached_property
    def stack(self) -> Stack:
        """The methods, with their settings."""
        return Stack(self.method, self.method_settings)

    @property
    def sized(self) -> bool:
        """Whether it has a `size` or a `memory` to fit."""
        return bool(self.size or self.memory)

    @property
    def budgeted(self) -> bool:
        """Whether a search chooses its layers' grids or widths."""
        return bool(self.sized or self.target_bits)

    @property
    def calibrated(self) -> bool:
        """Whether it needs calibration text."""
        centred = any(rounding_options("activations", text).centred for text in self.input_roundings)
        return bool(self.static or centred or self.budgeted or self.stack.having("calibrated"))

    @property
    def kinds_of_layer(self) -> list[dict[str, Any]]:
        """The recipe's own settings for a layer, and those under each override."""
        return [self.layer_settings([override]) for override in [{}, *self.overrides.values()]]

    @property
    def input_roundings(self) -> list[str]:
        """Each way in which some layer's input is rounded."""
        return [*dict.fromkeys(layer["activations"] for layer in self.kinds_of_layer if layer["activations"])]

    @property
    def static(self) -> bool:
        """Whether any range of activations, keys or values is calibrated."""
        cache = self.kv_cache and rounding_options("kv_cache", self.kv_cache).static
        return bool(cache) or any(layer["static_activations"] for layer in self.kinds_of_layer)

    @property
    def sees_own_block(self) -> bool:
        """Whether a layer's calibration input has been through the rounded layers of its own block."""
        return self.propagate in (None, "within_blocks")

    @property
    def sees_earlier_blocks(self) -> bool:
        """Whether a layer's calibration input has been through the rounded layers of earlier blocks."""
        return self.propagate in (None, "between_blocks")

    @property
    def unpackable(self) -> list[str]:
        """Each reason why no packed layer can hold the rounded weights."""
        options = [grid_options(layer["grid_options"]) for layer in self.kinds_of_layer]
        reasons = {
            "groups that run down the columns": any(each.down for each in options),
            "columns left in float": any(each.float_columns for each in options),
        }
        return [words for words, present in reasons.items() if present]

    @property
    def scatters(self) -> bool:
        """Whether groups follow the order of solving, so that a checkpoint needs an index of them."""
        grouped = any(layer["group_size"] != "channel" for layer in self.kinds_of_layer)
        return grouped and bool(self.stack.having("scatters"))

    @property
    def transforms(self) -> bool:
        """Whether weights are scaled or rotated before they are rounded."""
        return bool(self.stack.having("transforms"))

    @property
    def simulations(self) -> list[str]:
        """What happens as the model runs, beyond multiplying by its weights."""
        rounded = [f"{text} activations" for text in self.input_roundings]
        rounded += [f"the {self.kv_cache} KV cache"] if self.kv_cache else []
        return [*rounded, *(words for method in self.stack for words in method.simulations)]

    def layer_settings(self, overrides: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """The settings for a layer that these overrides cover."""
        return overridden({name: getattr(self, name) for name in LAYER_SETTINGS}, overrides)

    def __repr__(self) -> str:
        """The Python that makes this recipe, without the settings that are at their defaults."""
        usual = Recipe(method=self.method)._given() | {"method": Recipe.method, "bits": None}
        changed = (f"{name}={value!r}" for name, value in self._given().items() if value != usual.get(name))
        return f"Recipe({', '.join(changed)})"

    def brief(self) -> str:
        """As it prints, but without the overrides if there are many, as there are once a size has been fitted."""
        if len(self.overrides) <= LISTED_OVERRIDES:
            return repr(self)
        return repr(self).replace(repr(self.overrides), f"{{… {len(self.overrides)} patterns}}")

    def _given(self) -> dict[str, Any]:
        given = {name: value for name, value in asdict(self).items() if value is not None}
        own = given.pop("method_settings")
        return given | own

    def to_record(self) -> dict[str, Any]:
        """As a saved study holds it."""
        return self.to_dict()

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Recipe":
        """The reverse of `to_record`."""
        return cls(**{key: value for key, value in record.items() if key != "version"})

    def to_dict(self) -> dict[str, Any]:
        """Every setting that is not None, as `recipe.json` has it."""
        return {"version": RECIPE_VERSION, **self._given(), "skip": list(self.skip)}

    def save(self, path: str | PathLike[str], *, overwrite: bool = False) -> Path:
        """Write it as JSON."""
        return write_text(path, json.dumps(self.to_dict(), indent=2) + "\n", overwrite)

    @classmethod
    def named(cls, name: str, **settings: Any) -> "Recipe":
        """One of the named recipes, with any of its settings changed."""
        if name not in NAMED_RECIPES:
            raise SettingError(f"There is no recipe named {name!r}.", choices(name, NAMED_RECIPES))
        return amended(NAMED_RECIPES[name], settings)

    @classmethod
    def open(cls, path: str | PathLike[str]) -> "Recipe":
        """Read a JSON recipe, such as the `recipe.json` in a saved checkpoint."""
        return cls(**read_settings(expanded(path)))


def amended(settings: Mapping[str, Any], changes: Mapping[str, Any]) -> Recipe:
    """A change wins over a setting. If it changes the method, the settings of methods that are gone go too.

    A width takes the place of a budget, and the other way round. What a new grid or method fixes goes as well.
    """
    base = Recipe(**settings)
    new = Recipe(method=changes.get("method", base.method))
    kept = {method.name for method in base.stack}
    staying = {name for method in new.stack if method.name in kept for name in method.settings()}
    gone = method_settings().keys() - (staying & new.stack.settings.keys())
    ceilings = {name for name in CEILINGS if changes.get(name)}
    gone |= {"bits", *CEILINGS} if ceilings else {*BUDGET_SETTINGS} if changes.get("bits") else set()
    gone |= {*SIZE_SETTINGS} if changes.get("target_bits") else {"context"} if changes.get("size") else set()
    gone |= {other for pair in TABLE_SETTINGS.items() for one, other in (pair, pair[::-1]) if one in changes}
    if (grid := checked("grid", changes.get("grid", base.grid))) != base.grid:
        fixed = {"bits": GRIDS[grid].bits, "symmetric": GRIDS[grid].bits, "group_size": GRIDS[grid].group_size}
        gone |= {name for name, is_fixed in fixed.items() if is_fixed}
    if new.stack.having("fits_zeros") and not base.stack.having("fits_zeros"):
        gone.add("symmetric")
    if not (new.calibrated or base.static_activations or ceilings or (base.budgeted and "bits" not in changes)):
        gone |= {"max_tokens", "propagate"}
    return Recipe(**{name: value for name, value in settings.items() if name not in gone} | dict(changes))


def read_settings(path: Path) -> dict[str, Any]:
    settings = read_config(path, ["version", *(item.name for item in fields(Recipe)), *method_settings()])
    if not isinstance(settings, dict):
        raise SettingError(f"{path} does not hold a recipe.", 'Write an object such as {"bits": 4}.')
    version = whole_number(f"The version in {path}", settings.pop("version", RECIPE_VERSION), 1)
    if version > RECIPE_VERSION:
        raise SettingError(
            f"{path} is a recipe of version {version}, and this release reads up to {RECIPE_VERSION}.",
            "Upgrade qworkbench.",
        )
    return settings
