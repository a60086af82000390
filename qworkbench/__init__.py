"""Quantize a language model, and see what that did to it.

The names in `__all__` are the public interface. So is what the manual describes of `widgets`, `compat` and `lessons`,
and the base classes in docs/extending.md. Everything else is internal.
"""

import gc
from importlib import import_module
from typing import TYPE_CHECKING, Any

from qworkbench.core.errors import Cancelled, QWorkbenchError, QWorkbenchWarning
from qworkbench.core.version import __version__

if TYPE_CHECKING:
    from qworkbench.recipe import Recipe
    from qworkbench.study import Study
    from qworkbench.study.publishing import push
    from qworkbench.study.variant import load
    from qworkbench.widgets import Workbench

__all__ = [
    "Cancelled",
    "QWorkbenchError",
    "QWorkbenchWarning",
    "Recipe",
    "Study",
    "Workbench",
    "__version__",
    "load",
    "push",
]

# Imported on first use: torch takes seconds, and a compute host may have no widget libraries.
_LAZY = {
    "Recipe": "recipe",
    "Study": "study",
    "load": "study.variant",
    "push": "study.publishing",
    "Workbench": "widgets",
}


def __getattr__(name: str) -> Any:
    if name == "widgets":
        return _imported("widgets")
    if name in _LAZY:
        return getattr(_imported(_LAZY[name]), name)
    raise AttributeError(f"module 'qworkbench' has no attribute {name!r}")


def _imported(name: str) -> Any:
    """torch and transformers make a million objects that stay. Searching them for garbage meanwhile takes seconds."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        return import_module(f"qworkbench.{name}")
    finally:
        if collecting:
            gc.enable()


def __dir__() -> list[str]:
    return [*__all__, "widgets"]
