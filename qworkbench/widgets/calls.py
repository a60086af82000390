"""A call on a study, which can be made and can be written as Python."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from qworkbench.core.progress import OnProgress
from qworkbench.recipe import Recipe
from qworkbench.study import Study


@dataclass(frozen=True)
class Call:
    """A call of one of the study's methods. It can be compared with the last, shown as Python, and made."""

    method: str
    arguments: tuple[Any, ...] = ()
    keywords: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return call(f"study.{self.method}", *self.arguments, **self.keywords)

    def on(self, study: Study, progress: OnProgress) -> Any:
        method = attrgetter(self.method)(study)
        reports = {"progress": progress} if "progress" in inspect.signature(method).parameters else {}
        return method(*self.arguments, **self.keywords, **reports)


def call(function: str, *arguments: object, **keywords: object) -> str:
    """A line of Python. Keywords that are None are left out."""
    given = [f"{name}={_written(value)}" for name, value in keywords.items() if value is not None]
    return f"{function}({', '.join([*map(_written, arguments), *given])})"


def _written(value: object) -> str:
    return f"qw.{value!r}" if isinstance(value, Recipe) else repr(value)
