"""What the lessons in `notebooks/` need besides a study: a check for each exercise, and tables that need no kernel."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

from qworkbench.core.display import Shown, Table
from qworkbench.core.errors import SettingError, first_line, whole_number
from qworkbench.lessons.exercises import EXERCISES, Wrong

__all__ = ["check", "findings", "table"]


@dataclass(frozen=True, repr=False)
class Verdict:
    """It is true if the answer was right."""

    right: bool
    words: str

    def __bool__(self) -> bool:
        return self.right

    def __repr__(self) -> str:
        return f"{'✓ Right.' if self.right else '✗ Not yet.'} {self.words}"

    def _repr_html_(self) -> str:
        edge = "#009e73" if self.right else "#e69f00"
        return f'<div style="padding:8px 12px;border-left:3px solid {edge}">{escape(repr(self))}</div>'


@dataclass(frozen=True, repr=False)
class _Listed(Shown):
    content: Table

    def table(self) -> Table:
        return self.content


def check(lesson: int, answer: Callable[..., Any]) -> Verdict:
    """Try a lesson's exercise on small tensors. A wrong answer raises nothing, so that Run All goes on."""
    exercise = EXERCISES[whole_number("lesson", lesson, 1, len(EXERCISES)) - 1]
    if not callable(answer):
        raise SettingError(f"A {type(answer).__name__} is not a function.", "Give its name, without calling it.")

    def call(*arguments: Any) -> Any:
        try:  # on copies, since it may change what it is given
            result = answer(*(each.clone() if hasattr(each, "clone") else each for each in arguments))
        except Exception as error:
            raise Wrong(f"It raised {type(error).__name__}: {first_line(error)}.") from error
        if result is None:
            raise Wrong("It returns nothing so far. Write your answer in place of the dots, and run the cell again.")
        return result

    try:
        return Verdict(True, exercise(call))
    except Wrong as wrong:
        return Verdict(False, str(wrong))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Shown:
    """Floats are shown to three digits."""
    cells = [[f"{cell:#.3g}".rstrip(".") if isinstance(cell, float) else str(cell) for cell in row] for row in rows]
    return _Listed(Table(header, cells))


def findings(claims: Mapping[str, object]) -> Shown:
    """Each claim of a lesson, and whether this run bore it out. With another model or text, some may fail."""
    return table(("claim", "in this run"), [(claim, "✓ yes" if held else "✗ no") for claim, held in claims.items()])
