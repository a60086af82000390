"""A recipe as a form. Methods and their settings come from `METHODS`, so a new one appears by itself."""

from collections.abc import Callable, Mapping
from typing import Any

import ipywidgets as widgets

from qworkbench.errors import SettingError
from qworkbench.recipe import METHODS, Recipe
from qworkbench.widgets import markup
from qworkbench.widgets.controls import (
    Action,
    button,
    column,
    field,
    fold,
    replace_children,
    row,
    show,
    styled,
)

_BITS = list(range(2, 9))
_GROUPS = [("Automatic", "auto"), *((str(n), n) for n in (16, 32, 64, 128, 256)), ("Per channel", "channel")]
_GRIDS = [("Symmetric", True), ("Asymmetric", False)]
_GROUP_TIP = "How many weights share a scale. Smaller groups are more accurate, and take more room."
_GRID_TIP = "An asymmetric grid also stores a zero point for each group"
_SOLVER_LABELS = {
    "act_order": ("Largest inputs first", "act_order: round the columns with the largest inputs first"),
    "damping": ("Damping", "Added to the Hessian's diagonal, as a share of its mean"),
    "ridge": ("Ridge", "How firmly the correction of earlier layers' errors is held back"),
}


class RecipeForm(widgets.Box):
    def __init__(self, on_change: Action) -> None:
        self._on_change = on_change
        default = Recipe()
        self._method = field(widgets.Dropdown, "Method", "How to choose each weight's level", options=[*METHODS])
        self._plain = {
            "method": self._method,
            "bits": field(widgets.ToggleButtons, "Bits", "Bits for each weight", options=_BITS),
            "group_size": field(widgets.Dropdown, "Group size", _GROUP_TIP, options=_GROUPS),
            "symmetric": field(widgets.Dropdown, "Grid", _GRID_TIP, options=_GRIDS),
        }
        self._about = widgets.HTML()
        self._skip = field(
            widgets.Text,
            "Leave in float",
            "Layer patterns, with commas between them",
            placeholder="down_proj, layers.0",
        )
        self._solvers = {
            name: {key: _solver_field(key, value) for key, value in method.settings.items()}
            for name, method in METHODS.items()
        }
        solver_fields = [control for fields in self._solvers.values() for control in fields.values()]
        self._overrides = column()
        more = fold(
            "Single layers and solver settings",
            row(styled(self._skip, "grow"), *solver_fields),
            self._overrides,
            row(button("Add an override", "Give some layers other settings", lambda: self._add_override("", {}))),
        )
        super().__init__([row(*self._plain.values()), self._about, more])
        styled(self, "column", "tight")
        self.write(default)
        for control in (*self._plain.values(), self._skip, *solver_fields):
            control.observe(lambda _: on_change(), "value")

    def read(self) -> Recipe:
        method = self._method.value
        changed = {
            key: control.value
            for key, control in self._solvers[method].items()
            if control.value != METHODS[method].settings[key]
        }
        overrides = [override.read() for override in self._overrides.children if override.pattern]
        if len(dict(overrides)) < len(overrides):
            raise SettingError("Two overrides have the same pattern.", "Merge them into one.")
        return Recipe(
            **{key: control.value for key, control in self._plain.items()},
            skip=[pattern.strip() for pattern in self._skip.value.split(",") if pattern.strip()],
            overrides=dict(overrides),
            **changed,
        )

    def write(self, recipe: Recipe) -> None:
        for key, control in self._plain.items():
            _select(control, getattr(recipe, key))
        self._skip.value = ", ".join(recipe.skip)
        for key, control in self._solvers[recipe.method].items():
            given = getattr(recipe, key)
            control.value = METHODS[recipe.method].settings[key] if given is None else given
        replace_children(self._overrides, [])
        for pattern, settings in recipe.overrides.items():
            self._add_override(pattern, settings)

    def refresh(self) -> None:
        self._about.value = markup.hint(f"{METHODS[self._method.value].summary}.")
        for name, fields in self._solvers.items():
            for control in fields.values():
                show(control, name == self._method.value)
        show(self._overrides, self._overrides.children)

    def _add_override(self, pattern: str, settings: Mapping[str, Any]) -> None:
        self._overrides.children += (_Override(pattern, settings, self._on_change, self._drop_override),)
        self._on_change()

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
            "bits": menu("Their bits", "Bits for each of their weights", [(str(n), n) for n in _BITS]),
            "group_size": menu("Their group size", _GROUP_TIP, _GROUPS),
            "symmetric": menu("Their grid", _GRID_TIP, _GRIDS),
        }
        for key, value in settings.items():
            _select(self._settings[key], value)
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


def _solver_field(key: str, default: Any) -> widgets.Widget:
    label, tooltip = _SOLVER_LABELS.get(key, (key, f"The recipe's {key}"))
    if isinstance(default, bool):
        return field(widgets.Checkbox, label, tooltip, value=default)
    if isinstance(default, int):
        return field(widgets.IntText, label, tooltip, value=default)
    return field(widgets.FloatText, label, tooltip, value=default, step=0.01)


def _select(menu: widgets.Dropdown, value: Any) -> None:
    """Choose a value, and add it to the menu first if it is an unusual one, such as groups of 48."""
    options = [option if isinstance(option, tuple) else (str(option), option) for option in menu.options]
    if value not in [known for _, known in options]:
        menu.options = [*options, (str(value), value)]
    menu.value = value
