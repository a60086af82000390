"""A stack of methods. A recipe's `method` is one name, or several joined by "+"."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import permutations
from typing import Any

from qworkbench.core.errors import SettingError
from qworkbench.grids.common.options import ZERO_FIT, GridOptions, grid_options
from qworkbench.methods.common.method import (
    METHODS,
    ROLES,
    DescentMethod,
    Method,
    RotationMethod,
    ScalingMethod,
    Setting,
    Solver,
    TuningMethod,
)


class Stack:
    """The methods in running order, with their settings. Where two share one, the first's default stands."""

    def __init__(self, names: object, given: Mapping[str, Any] | None = None) -> None:
        kinds = _by_role(names)
        self.finds_ranges = any(kind.finds_ranges for kind in kinds)
        self.settings: dict[str, Setting] = {}
        for kind in kinds:
            used = {name: each for name, each in kind.settings().items() if not (each.of_ranges and self.finds_ranges)}
            self.settings |= {name: each for name, each in used.items() if name not in self.settings}
        self.values = {name: each.default for name, each in self.settings.items()} | dict(given or {})
        self._methods = [
            kind(**{name: self.values[name] for name in kind.settings().keys() & self.values}) for kind in kinds
        ]
        self.name = "+".join(m.name for m in self if len(kinds) == 1 or not (isinstance(m, Solver) and m.implied))

        in_role: dict[str, Any] = {method.role: method for method in self}
        self.solver: Solver = in_role["solver"]
        self.rotation: RotationMethod | None = in_role.get("rotation")
        self.scaling: ScalingMethod | None = in_role.get("scaling")
        self.descent: DescentMethod | None = in_role.get("descent")
        self.tuning: TuningMethod | None = in_role.get("tuning")

    def __iter__(self) -> Iterator[Method]:
        return iter(self._methods)

    def having(self, trait: str) -> list[str]:
        """The names of the methods that have this attribute set, such as "calibrated"."""
        return [method.name for method in self if getattr(method, trait)]

    @property
    def needs_hessian(self) -> bool:
        idle = (ScalingMethod, TuningMethod) if self.finds_ranges else ()  # they need it only to clip
        return any(method.needs_hessian and not isinstance(method, idle) for method in self)

    def grid_options(self, text: str | None) -> GridOptions:
        options = grid_options(text)
        return replace(options, fit=ZERO_FIT) if self.having("fits_zeros") else options


def _by_role(names: object) -> list[type[Method]]:
    named: dict[str, type[Method]] = {}
    for kind in map(METHODS.find, names.split("+") if isinstance(names, str) else [names]):
        if kind.role in named:
            raise SettingError(f"{named[kind.role].name!r} and {kind.name!r} do the same job.", "Choose one of them.")
        named[kind.role] = kind
    for one, other in permutations(named.values(), 2):
        if reason := one.clash(other):
            raise SettingError(f"{one.name!r} cannot be stacked with {other.name!r}: {reason}.", "Leave one out.")
    named.setdefault("solver", next(kind for kind in METHODS.values() if issubclass(kind, Solver) and kind.implied))
    return [named[role] for role in ROLES if role in named]


def method_settings() -> dict[str, Setting]:
    """Those of all methods."""
    return {name: each for kind in METHODS.values() for name, each in kind.settings().items()}
