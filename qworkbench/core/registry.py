"""Find methods, grids, formats and measures by name. Each registers itself, in the file that defines it."""

import pkgutil
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any, Generic, TypeVar

from qworkbench.core.errors import SettingError, choices

PLUGINS = "qworkbench.plugins"  # the group of entry points by which another package adds its own
Item = TypeVar("Item")
_importing = threading.RLock()
_registries: list["Registry[Any]"] = []


class Registry(Mapping[str, Item], Generic[Item]):
    """Every module of `package` is imported when this is first read. Items are listed by `order`, and then by name."""

    def __init__(self, kind: str, package: str, order: Callable[[Item], Any] = lambda item: 0) -> None:
        self._kind, self._package, self._order = kind, package, order
        self._items: dict[str, Any] = {}
        self._imported = False
        _registries.append(self)

    def add(self, item: Any) -> Any:
        """Use it as a decorator. A second definition takes the place of the first, so that a cell can be run again."""
        items = {**self._items, item.name: item}
        self._items = dict(sorted(items.items(), key=lambda pair: (self._order(pair[1]), pair[0])))
        return item

    def remove(self, name: str) -> None:
        """Unregister a name, if it is there."""
        self._items = {other: item for other, item in self._items.items() if other != name}

    def find(self, name: object) -> Item:
        """By a name as a user typed it."""
        if not isinstance(name, str) or name.strip().lower() not in self:
            raise SettingError(f"There is no {self._kind} {name!r}.", choices(name, self))
        return self[name.strip().lower()]

    def __getitem__(self, name: str) -> Item:
        return self._all()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._all())

    def __len__(self) -> int:
        return len(self._all())

    def _all(self) -> dict[str, Any]:
        if not self._imported:
            with _importing:
                for module in pkgutil.iter_modules(import_module(self._package).__path__, f"{self._package}."):
                    import_module(module.name)
                self._imported = True
                _import_plugins()
        return self._items


def import_registered() -> None:
    """Import the modules of every registry, so that the classes that they define are known."""
    for registry in _registries:
        len(registry)


@cache
def _import_plugins() -> None:
    for plugin in entry_points(group=PLUGINS):
        import_module(plugin.module)
