"""The recipe itself: frozen, checked when it is made, and saved as JSON."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from os import PathLike
from pathlib import Path
from typing import Any

from qworkbench.core.errors import SettingError, choices, whole_number
from qworkbench.core.files import expanded, read_config, write_text
from qworkbench.grids.options import grid_options, rounding_options
from qworkbench.grids.scheme import GRIDS
from qworkbench.recipe.contradictions import refuse_idle_options
from qworkbench.recipe.layers import layer_contradiction, overridden, symmetric_by_default
from qworkbench.recipe.settings import LAYER_SETTINGS, check_keys, checked
from qworkbench.recipe.stack import CORRECTING, METHODS, parse_stack, stack_name, stack_settings

RECIPE_VERSION = 1
METHOD_SETTINGS = {name for method in METHODS.values() for name in method.settings}
BUDGET_SETTINGS = ("target_bits", "widths", "fused_alike")
WIDTHS = (2, 3, 4, 5, 6, 8)
_IDLE = {"grid_options": "", "activations": "float", "static_range": "max", "propagate": "all"}  # the same as None
NAMED_RECIPES: Mapping[str, Mapping[str, Any]] = {
    "fast": {"max_tokens": 2048},
    "default": {},
    "best": {"method": "guided+descent", "own_tokens": 24576, "sweeps": 1},
}


class _RefusesUnknownSettings(type):
    """Answers a misspelt keyword with the nearest real one, where Python would only say TypeError."""

    def __call__(cls, *args: Any, **settings: Any) -> Any:
        check_keys(settings, cls.__annotations__, "A recipe")
        return super().__call__(*args, **settings)


@dataclass(frozen=True, kw_only=True, repr=False)
class Recipe(metaclass=_RefusesUnknownSettings):
    """How to quantize a model. docs/methods.md explains the methods and their settings.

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
    activations, kv_cache: such as "int8", "fp8" or "int4+asymmetric", to simulate rounding those as well.
    static_activations: one calibrated scale for each layer's input, in place of one for each token.
    static_range: how that is calibrated: "max" (the default), "mean", "moving" or "mse".
    propagate: which earlier rounding a layer's calibration input has been through: "all" (the default), that
        "between_blocks", that "within_blocks", or "none".
    max_tokens: use no more of the calibration than this.
    """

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
    activations: str | None = None
    static_activations: bool = False
    static_range: str | None = None
    kv_cache: str | None = None
    propagate: str | None = None
    max_tokens: int | None = None

    # The methods' own settings. None takes the method's default.
    act_order: bool | None = None
    damping: float | None = None
    static_groups: bool | None = None
    ridge: float | None = None
    output_damping: float | None = None
    own_tokens: int | None = None
    rotation: str | None = None
    online_rotations: bool | None = None
    awq_scales: str | None = None
    scale_shared_values: bool | None = None
    awq_clip: str | None = None
    mirrored_clip: bool | None = None
    smoothing: float | None = None
    sweeps: int | None = None
    steps: int | None = None
    learning_rate: float | None = None
    learn_clipping: bool | None = None
    learn_scales: bool | None = None
    scale_rate: float | None = None
    weight_decay: float | None = None
    augmented_loss: bool | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        stack = parse_stack(self.method)
        tidy: dict[str, Any] = {"method": stack_name(stack)}
        for item in fields(self):
            value = getattr(self, item.name)
            if item.name == "method" or (value is None and item.default is None):
                continue
            if item.name in METHOD_SETTINGS and item.name not in stack_settings(stack):
                raise SettingError(f"The method {tidy['method']!r} has no use for {item.name}.", "Leave it out.")
            tidy[item.name] = checked(item.name, value)
        if "target_bits" not in tidy:
            tidy.setdefault("bits", GRIDS[tidy["grid"]].bits or 4)
        tidy.setdefault("symmetric", symmetric_by_default(tidy["grid"], stack))
        tidy |= {name: None for name, idle in _IDLE.items() if tidy.get(name) == idle}
        for name, value in tidy.items():
            object.__setattr__(self, name, value)
        self._refuse_contradictions()

    def _refuse_contradictions(self) -> None:
        if self.target_bits is None and (self.widths or self.fused_alike is not None):
            raise SettingError("widths and fused_alike are for a budget, and there is none.", "Add target_bits.")
        if self.target_bits and self.bits:
            raise SettingError("target_bits chooses each layer's bits, so bits cannot be set too.", "Leave one out.")
        if self.target_bits and (self.grid != "int" or self._stack["solver"] == "float"):
            raise SettingError("target_bits chooses among integer widths.", "Leave it out, or round to grid='int'.")
        for layer in self._kinds_of_layer:
            if problem := layer_contradiction(layer, self.method):
                raise SettingError(*problem)
        if self.static_activations and not self.activations:
            raise SettingError("static_activations is set, and activations is not.", "Add activations='int8'.")
        refuse_idle_options(self)
        if self._static and "omniquant" in self._stack.values() and self.learn_scales is not False:
            raise SettingError(
                "Static activation scales would be out of date once 'omniquant' had learned its own scales.",
                "Set learn_scales=False, or use a scale for each token.",
            )
        rounded = [name for name in ("activations", "kv_cache", "head_bits", "embedding_bits") if getattr(self, name)]
        if self._stack["solver"] == "float" and rounded:
            raise SettingError("The method 'float' rounds nothing.", f"Leave out {' and '.join(rounded)}.")
        if self.max_tokens and not self._calibrated:
            raise SettingError(f"The method {self.method!r} has no use for max_tokens.", "Leave it out.")

    @property
    def _stack(self) -> dict[str, str]:
        return parse_stack(self.method)

    @property
    def _calibrated(self) -> bool:
        centred = any(rounding_options("activations", text).centred for text in self._activations)
        return bool(self._static or centred or self.target_bits) or any(
            METHODS[name].calibrated for name in self._stack.values()
        )

    @property
    def _kinds_of_layer(self) -> list[dict[str, Any]]:
        """The recipe's own settings for a layer, and those under each override."""
        return [self._layer_settings([override]) for override in [{}, *self.overrides.values()]]

    @property
    def _activations(self) -> list[str]:
        """Each way in which some layer's input is rounded."""
        found = [self.activations, *(override.get("activations") for override in self.overrides.values())]
        return [text for text in dict.fromkeys(found) if text and text != "float"]

    @property
    def _static(self) -> bool:
        """Whether any range of activations, keys or values is calibrated."""
        cache = self.kv_cache and rounding_options("kv_cache", self.kv_cache).static
        return bool(
            cache or self.static_activations or any(o.get("static_activations") for o in self.overrides.values())
        )

    @property
    def _sees_own_block(self) -> bool:
        return self.propagate in (None, "within_blocks")

    @property
    def _sees_earlier_blocks(self) -> bool:
        return self.propagate in (None, "between_blocks")

    @property
    def _unpackable(self) -> list[str]:
        """Each reason why no packed layer can hold the rounded weights."""
        options = [grid_options(layer["grid_options"]) for layer in self._kinds_of_layer]
        reasons = {
            "groups that run down the columns": any(each.down for each in options),
            "columns left in float": any(each.float_columns for each in options),
        }
        return [words for words, present in reasons.items() if present]

    @property
    def _scatters(self) -> bool:
        """Whether groups follow the order of solving, so that a checkpoint needs an index of them."""
        grouped = any(layer["group_size"] != "channel" for layer in self._kinds_of_layer)
        return grouped and self.static_groups is False and self.act_order is not False

    @property
    def _corrects(self) -> bool:
        return self._stack["solver"] in CORRECTING

    @property
    def _transforms(self) -> bool:
        """Whether weights are scaled or rotated before they are rounded."""
        learns = "omniquant" in self._stack.values() and self.learn_scales is not False
        return "rotation" in self._stack or "scaling" in self._stack or learns

    @property
    def _simulations(self) -> list[str]:
        """What happens as the model runs, beyond multiplying by its weights."""
        parts = {
            **{f"{text} activations": text for text in self._activations},
            f"the {self.kv_cache} KV cache": self.kv_cache,
            "online rotations": self.online_rotations,
        }
        return [words for words, present in parts.items() if present]

    def _layer_settings(self, overrides: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """The settings for a layer that these overrides cover."""
        return overridden({name: getattr(self, name) for name in LAYER_SETTINGS}, overrides)

    def __repr__(self) -> str:
        """The Python that makes this recipe, without the settings that are at their defaults."""
        usual = Recipe(method=self.method)
        changed = [
            item.name
            for item in fields(self)
            if getattr(self, item.name) != (item.default if item.name == "method" else getattr(usual, item.name))
            or item.name == "bits"
            if item.name != "bits" or self.bits
        ]
        return f"Recipe({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"

    def to_dict(self) -> dict[str, Any]:
        settings = {name: value for name, value in asdict(self).items() if value is not None}
        return {"version": RECIPE_VERSION, **settings, "skip": list(self.skip)}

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
    staying = {name for method in {*base._stack.values()} & {*new._stack.values()} for name in METHODS[method].settings}
    gone = METHOD_SETTINGS - (staying & {*stack_settings(new._stack)})
    gone |= {"bits"} if changes.get("target_bits") else {*BUDGET_SETTINGS} if changes.get("bits") else set()
    if (grid := checked("grid", changes.get("grid", base.grid))) != base.grid:
        fixed = {"bits": GRIDS[grid].bits, "symmetric": GRIDS[grid].bits, "group_size": GRIDS[grid].group_size}
        gone |= {name for name, is_fixed in fixed.items() if is_fixed}
    if "hqq" in {*new._stack.values()} - {*base._stack.values()}:
        gone.add("symmetric")
    if not (new._calibrated or base.static_activations or changes.get("target_bits", base.target_bits)):
        gone |= {"max_tokens", "propagate"}
    return Recipe(**{name: value for name, value in settings.items() if name not in gone} | dict(changes))


def read_settings(path: Path) -> dict[str, Any]:
    settings = read_config(path, ["version", *(item.name for item in fields(Recipe))])
    if not isinstance(settings, dict):
        raise SettingError(f"{path} does not hold a recipe.", 'Write an object such as {"bits": 4}.')
    version = whole_number(f"The version in {path}", settings.pop("version", RECIPE_VERSION), 1)
    if version > RECIPE_VERSION:
        raise SettingError(
            f"{path} is a recipe of version {version}, and this release reads up to {RECIPE_VERSION}.",
            "Upgrade qworkbench.",
        )
    return settings
