"""A recipe as a form. Methods and their settings come from `METHODS`, so a new one appears by itself."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import ipywidgets as widgets

from qworkbench.core.errors import SettingError
from qworkbench.formats.common.runtimes import RUNTIMES
from qworkbench.grids import GRIDS
from qworkbench.methods.common.method import METHODS, Setting, Solver
from qworkbench.methods.common.stack import Stack
from qworkbench.recipe import NAMED_RECIPES, Recipe
from qworkbench.recipe.settings import ROUNDINGS
from qworkbench.widgets import markup
from qworkbench.widgets.controls import (
    Action,
    button,
    choose,
    column,
    field,
    fold,
    replace_children,
    row,
    set_style,
    show,
    styled,
)
from qworkbench.widgets.small_machines import SMALL_TOKENS, is_small
from qworkbench.widgets.wording import method_line, method_title

_BITS = list(range(2, 9))
_GROUPS = [("Automatic", "auto"), *((str(n), n) for n in (16, 32, 64, 128, 256)), ("Per channel", "channel")]
_GRIDS = [("Symmetric", True), ("Asymmetric", False)]
_SIZE_TIP = "The most that the weight files may take. Every tensor then gets the grid that serves best"
_MEMORY_TIP = "In place of a size: room for the weights, and for the KV cache of one conversation"
_TABLE_GRID_TIP = "One of GGUF's grids, in place of so many bits"
_GROUP_TIP = "How many weights share a scale. Smaller groups are more accurate, and take more room."
_GRID_TIP = "An asymmetric grid also stores a zero point for each group"
LEVELS_TIP = "The values that a weight may take"
_ROUNDINGS = [("Float", None), *((name, name) for name in ROUNDINGS)]
_EMBEDDING_BITS = [("Float", None), *((f"{bits} bits", bits) for bits in (8, 6, 5, 4))]
_HEAD_TIP = "Every token reads the whole head, so a narrower one decodes faster. Tied embeddings go with it"
_HEAD_METHOD_TIP = "What solves the head and the embeddings. By default, clipping and then GPTQ"
_EMBEDDINGS_TIP = "Narrower embeddings make the model smaller. A tied head goes with them"
_TOKENS = [("All", None), *((f"{n:,}", n) for n in (2048, 4096, 8192, 16384))]
_OPTIONS_TIP = "Finer points, joined by +, such as rows=all or fit=mse. The manual's page on methods lists them"
_STATIC_RANGES = [("Largest seen", None), ("Samples' mean", "mean"), ("Moving mean", "moving"), ("Least error", "mse")]
_SEEN = [
    ("All", None),
    ("Of earlier blocks", "between_blocks"),
    ("Of its own block", "within_blocks"),
    ("None", "none"),
]
_SEEN_TIP = "propagate: which earlier rounding a layer's calibration input has been through"
_PRESET_TIPS = {
    "fast": "A quick look, from a little of the calibration",
    "default": "Each layer cancels the error of those before it",
    "best": "Loses the least, and takes several times as long",
}


def grid_choices() -> list[tuple[str, str]]:
    return [("Integers" if grid.plain else name.upper(), name) for name, grid in GRIDS.items()]


class RecipeForm(widgets.Box):
    """`beside` goes at the end of its first row, `under` at the end of its second, and `folds` beside its own."""

    def __init__(
        self,
        on_change: Action,
        beside: Sequence[widgets.Widget] = (),
        under: Sequence[widgets.Widget] = (),
        folds: Sequence[widgets.Widget] = (),
    ) -> None:
        self._on_change, self._writing = on_change, False
        alone = [(method_title(name), name) for name, method in METHODS.items() if method.standalone]
        self._method = field(widgets.Dropdown, "Method", "How to choose each weight's level", options=alone)
        self._stacked = field(
            widgets.Text, "Stack with", f"More methods, from: {', '.join(METHODS)}", placeholder="awq, descent"
        )
        local = [name for name, method in METHODS.items() if method.local and issubclass(method, Solver)]
        head_methods = [("Automatic", None), *((method_title(name), name) for name in local)]
        runtimes = [("Automatic", None), *((runtime.title, name) for name, runtime in RUNTIMES.items())]
        self._size = styled(field(widgets.Text, "Size", _SIZE_TIP, placeholder="such as 4GB"), "number")
        self._memory = styled(field(widgets.Text, "Memory", _MEMORY_TIP, placeholder="such as 8GB"), "number")
        self._context = styled(
            field(widgets.Text, "Context", "Tokens that the memory has to hold", placeholder="4096"), "number"
        )
        tables = [("By bits", None), *((name.upper(), name) for name, grid in GRIDS.items() if grid.gguf)]
        main = {
            "runtime": field(widgets.Dropdown, "Runs in", "What has to load it", options=runtimes, index=0),
            "bits": field(widgets.ToggleButtons, "Bits", "Bits for each weight", options=_BITS),
            "group_size": field(widgets.Dropdown, "Group size", _GROUP_TIP, options=_GROUPS),
            "symmetric": field(widgets.Dropdown, "Grid", _GRID_TIP, options=_GRIDS),
        }
        rare = {
            "grid": field(widgets.Dropdown, "Levels", LEVELS_TIP, options=grid_choices()),
            "head_bits": field(widgets.Dropdown, "Head", _HEAD_TIP, options=_EMBEDDING_BITS, index=0),
            "head_grid": field(widgets.Dropdown, "Head's levels", _TABLE_GRID_TIP, options=tables, index=0),
            "head_method": field(widgets.Dropdown, "Head's method", _HEAD_METHOD_TIP, options=head_methods, index=0),
            "embedding_bits": field(widgets.Dropdown, "Embeddings", _EMBEDDINGS_TIP, options=_EMBEDDING_BITS, index=0),
            "embedding_grid": field(widgets.Dropdown, "Embeddings' levels", _TABLE_GRID_TIP, options=tables, index=0),
            "max_tokens": field(widgets.Dropdown, "Tokens to use", "Fewer is faster", options=_TOKENS, index=0),
            "kv_cache": field(widgets.Dropdown, "KV cache", "Simulate rounding it", options=_ROUNDINGS, index=0),
            "activations": field(
                widgets.Dropdown, "Activations", "Simulate rounding them", options=_ROUNDINGS, index=0
            ),
            "static_activations": field(widgets.Checkbox, "Static scales", "One for each layer, not for each token"),
            "static_range": field(
                widgets.Dropdown, "Static range", "How it is chosen", options=_STATIC_RANGES, index=0
            ),
            "propagate": field(widgets.Dropdown, "Errors seen", _SEEN_TIP, options=_SEEN, index=0),
        }
        self._plain = main | rare
        self._rare = rare
        self._about = widgets.HTML()
        self._skip = field(
            widgets.Text,
            "Leave in float",
            "Layer patterns, with commas between them",
            placeholder="down_proj, layers.0",
        )
        self._options = field(widgets.Text, "Grid options", _OPTIONS_TIP, placeholder="none")
        # Each method has its own controls, since two methods may give one setting different defaults.
        self._settings = {
            (name, key): _setting_field(each)
            for name, method in METHODS.items()
            for key, each in method.settings().items()
        }
        self._overrides = column()
        self._presets = {
            name: button(name.title(), _PRESET_TIPS[name], partial(self._take_method, Recipe.named(name)), "chip")
            for name in NAMED_RECIPES
        }
        more = fold(
            "More settings",
            row(styled(self._stacked, "grow"), *self._settings.values()),
            row(self._memory, self._context, *rare.values()),
            row(styled(self._skip, "grow"), styled(self._options, "grow")),
            self._overrides,
            row(button("Add an override", "Give some layers other settings", lambda: self._add_override("", {}))),
        )
        first = row(styled(self._method, "method"), self._size, *main.values(), *beside)
        second = styled(row(*self._presets.values(), styled(self._about, "grow"), *under), "tight")
        super().__init__([first, second, styled(row(more, *folds), "folds")])
        styled(self, "column", "tight")
        self.write(Recipe())
        typed = self._size, self._memory, self._context, self._stacked, self._skip, self._options
        for control in (*typed, *self._plain.values(), *self._settings.values()):
            control.observe(lambda _: self._changed(), "value")
        self._method.observe(lambda _: self._start_afresh(), "value")

    def _changed(self) -> None:
        if not self._writing:
            self._on_change()

    def _start_afresh(self) -> None:
        """A method that is chosen from the menu is that method, with nothing left over from the last."""
        if not self._writing:
            plain = Recipe(method=self._method.value)
            self._take_method(replace(plain, max_tokens=SMALL_TOKENS) if is_small() and plain.calibrated else plain)

    def _take_method(self, recipe: Recipe) -> None:
        with self._at_once():
            self._write_method(recipe)
        self._on_change()

    @contextmanager
    def _at_once(self) -> Iterator[None]:
        was, self._writing = self._writing, True
        try:
            yield
        finally:
            self._writing = was

    def read(self) -> Recipe:
        stack, fixed = self._stack(), self._not_ours_to_choose()
        given = {key: _typed(key, control) for key, control in self._controls_of(stack).items()}
        changed = {key: value for key, value in given.items() if not _is_default(value, stack.values[key])}
        overrides = [override.read() for override in self._overrides.children if override.pattern]
        if len(dict(overrides)) < len(overrides):
            raise SettingError("Two overrides have the same pattern.", "Merge them into one.")
        context = self._context.value.strip() if self._memory.value.strip() else ""
        return Recipe(
            method=stack.name,
            size=self._size.value.strip() or None,
            memory=self._memory.value.strip() or None,
            context=int(context) if context.isdecimal() else context or None,
            **{key: control.value for key, control in self._plain.items() if key not in fixed},
            skip=[pattern.strip() for pattern in self._skip.value.split(",") if pattern.strip()],
            grid_options=self._options.value,
            overrides=dict(overrides),
            **changed,
        )

    def write(self, recipe: Recipe) -> None:
        with self._at_once():
            self._write_method(recipe)
            for box, value in (
                (self._size, recipe.size),
                (self._memory, recipe.memory),
                (self._context, recipe.context),
            ):
                box.value = str(value or "")
            for key, control in self._plain.items():
                if not (recipe.sized and key == "bits"):
                    choose(control, getattr(recipe, key))
            self._skip.value, self._options.value = ", ".join(recipe.skip), recipe.grid_options or ""
            replace_children(self._overrides, [])
            for pattern, settings in recipe.overrides.items():
                self._add_override(pattern, settings)

    def refresh(self) -> None:
        try:
            stack = self._stack()
        except SettingError:
            stack = Stack(self._method.value)  # the forecast says what is wrong
        used, fixed = self._controls_of(stack).values(), self._not_ours_to_choose()
        for control in self._settings.values():
            show(control, control in used)
        for key, control in self._plain.items():
            show(control, key not in fixed)
        show(self._overrides, self._overrides.children)
        show(self._context, self._memory.value.strip())
        try:
            recipe = self.read()
            chosen, folded = _way_of_solving(recipe), self._folded_settings(recipe)
        except SettingError:
            chosen, folded = None, []
        also = f" Under “More settings”: {', '.join(folded)}." if folded else ""
        self._about.value = markup.hint(f"{method_line(self._method.value)}.{also}")
        for name, chip in self._presets.items():
            set_style(chip, "current", chosen == _way_of_solving(Recipe.named(name)))

    def _folded_settings(self, recipe: Recipe) -> list[str]:
        """Each setting in the fold that is not at its default, so that none works unseen."""
        plain, fixed = Recipe(method=recipe.method), self._not_ours_to_choose()
        controls = [each for key, each in self._rare.items() if key not in fixed and each.value != getattr(plain, key)]
        controls += [each for key, each in self._controls_of(recipe.stack).items() if key in recipe.method_settings]
        controls += [box for box in (self._stacked, self._memory, self._skip, self._options) if box.value.strip()]
        named = [f"{each.description.lower()} {getattr(each, 'label', each.value)}" for each in controls]
        return named + [markup.count(len(recipe.overrides), "override")] * bool(recipe.overrides)

    def show_automatic(self, resolved: Recipe) -> None:
        """In each number's empty box, show what the plan chose for it."""
        for key, control in self._controls_of(resolved.stack).items():
            if isinstance(control, widgets.Text):
                control.placeholder = str(getattr(resolved, key))

    def _names(self) -> list[str]:
        return [self._method.value, *self._stacked.value.replace(",", " ").replace("+", " ").split()]

    def _stack(self) -> Stack:
        return Stack("+".join(self._names()))

    def _controls_of(self, stack: Stack) -> dict[str, widgets.Widget]:
        owner = {key: method.name for method in reversed([*stack]) for key in method.settings()}
        return {key: self._settings[owner[key], key] for key in stack.settings}

    def _not_ours_to_choose(self) -> set[str]:
        """The settings that other choices have fixed, or made pointless. Their controls are hidden."""
        grid, methods = GRIDS[self._plain["grid"].value], [METHODS[name] for name in self._names() if name in METHODS]
        rounds_inputs = self._plain["activations"].value is not None
        sized = bool(self._size.value.strip() or self._memory.value.strip())
        tables = ("head_bits", "head_grid", "embedding_bits", "embedding_grid")
        calibrated = sized or any(method.calibrated for method in methods)
        static = rounds_inputs and self._plain["static_activations"].value
        static |= any(override.read()[1].get("static_activations", False) for override in self._overrides.children)
        own_ranges = static or "static" in (self._plain["kv_cache"].value or "")
        fixed = {
            "runtime": not sized,
            "grid": sized,
            "bits": sized or grid.bits,
            "group_size": sized or grid.group_size,
            "symmetric": sized or grid.bits or any(method.fits_zeros for method in methods),
            "head_method": not (sized or any(self._plain[key].value for key in tables)),
            "head_bits": self._plain["head_grid"].value,
            "embedding_bits": self._plain["embedding_grid"].value,
            "static_activations": not rounds_inputs,
            "static_range": not static,
            "max_tokens": not calibrated,
            "propagate": not (calibrated or own_ranges)
            or any(issubclass(method, Solver) and method.corrects for method in methods),
        }
        return {key for key, is_fixed in fixed.items() if is_fixed}

    def _write_method(self, recipe: Recipe) -> None:
        """Take how the recipe solves, and leave the bits, groups and layers as the user has them."""
        first, *others = recipe.method.split("+")
        choose(self._method, first)
        self._stacked.value = ", ".join(others)
        choose(self._plain["max_tokens"], recipe.max_tokens)
        for key, control in self._controls_of(recipe.stack).items():
            given = getattr(recipe, key)
            if isinstance(control, widgets.Text):
                control.value = "" if given is None else str(given)
            else:
                choose(control, recipe.stack.settings[key].default if given is None else given)

    def _add_override(self, pattern: str, settings: Mapping[str, Any]) -> None:
        self._overrides.children += (_Override(pattern, settings, self._on_change, self._drop_override),)
        self._changed()

    def _drop_override(self, override: "_Override") -> None:
        replace_children(self._overrides, [other for other in self._overrides.children if other is not override])
        self._on_change()


class _Override(widgets.Box):
    def __init__(
        self,
        pattern: str,
        settings: Mapping[str, Any],
        on_change: Action,
        on_drop: Callable[["_Override"], None],
    ) -> None:
        def menu(label: str, tooltip: str, options: list[tuple[str, Any]]) -> widgets.Dropdown:
            return field(widgets.Dropdown, label, tooltip, options=[("As above", None), *options], index=0)

        self._pattern = field(
            widgets.Text,
            "For layers",
            "A layer pattern. Later overrides win.",
            value=pattern,
            placeholder="v_proj",
        )
        self._settings = {
            "grid": menu("Their levels", LEVELS_TIP, grid_choices()),
            "bits": menu("Their bits", "Bits for each of their weights", [(str(n), n) for n in _BITS]),
            "group_size": menu("Their group size", _GROUP_TIP, _GROUPS),
            "symmetric": menu("Their grid", _GRID_TIP, _GRIDS),
        }
        # The rarer settings get a control only if a recipe brings them.
        rare: dict[str, tuple[str, str, list[tuple[str, Any]]]] = {
            "grid_options": ("Their grid options", _OPTIONS_TIP, [("None", "")]),
            "activations": ("Their activations", "Simulate rounding them", [("Float", "float"), *_ROUNDINGS[1:]]),
            "static_activations": ("Their scales", "For their activations", [("Static", True), ("Dynamic", False)]),
        }
        self._settings |= {key: menu(*parts) for key, parts in rare.items() if key in settings}
        for key, value in settings.items():
            choose(self._settings[key], value)
        for control in (self._pattern, *self._settings.values()):
            control.observe(lambda _: on_change(), "value")
        drop = button("Drop", "Take this override out", lambda: on_drop(self))
        super().__init__([styled(self._pattern, "grow"), *self._settings.values(), drop])
        styled(self, "row")

    @property
    def pattern(self) -> str:
        return self._pattern.value.strip()

    def read(self) -> tuple[str, dict[str, Any]]:
        return self.pattern, {key: menu.value for key, menu in self._settings.items() if menu.value is not None}


def _way_of_solving(recipe: Recipe) -> dict[str, Any]:
    return {key: getattr(recipe, key) for key in ("method", "max_tokens", "method_settings")}


def _setting_field(setting: Setting) -> widgets.Widget:
    label, tooltip, default = setting.label, setting.about, setting.default
    if setting.choices:
        return field(widgets.Dropdown, label, tooltip, options=setting.choices, value=default)
    if isinstance(default, bool):
        return field(widgets.Checkbox, label, tooltip, value=default)
    if isinstance(default, int):
        return field(widgets.IntText, label, tooltip, value=default)
    return styled(field(widgets.Text, label, tooltip, placeholder=str(default)), "number")


def _typed(key: str, control: widgets.Widget) -> Any:
    """A control's value. A number's box may be left empty, for the plan to fill."""
    if not isinstance(control, widgets.Text):
        return control.value
    try:
        return float(control.value) if control.value.strip() else None
    except ValueError:
        raise SettingError(f"{key} cannot be {control.value!r}.", "Give a number such as 0.1, or nothing.") from None


def _is_default(value: Any, default: Any) -> bool:
    return value is None if isinstance(default, float) else value == default
