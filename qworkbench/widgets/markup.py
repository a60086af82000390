"""Pieces of HTML. A widget does not sanitise its HTML, so every function here escapes its text."""

import re
import traceback
from collections.abc import Iterable, Mapping
from html import escape
from typing import Any

from qworkbench.core.display import Table
from qworkbench.core.errors import QWorkbenchError, first_line
from qworkbench.measures.plots.theme import slot
from qworkbench.widgets.wording import explained, for_the_screen


def text(words: str, style: str) -> str:
    """Words in one of the style sheet's classes, such as "hint" for `.qw-hint`."""
    return f'<div class="qw-{style}">{escape(words)}</div>'


def prose(words: str, style: str) -> str:
    """As `text`, with each term explaining itself."""
    return f'<div class="qw-{style}">{explained(escape(words))}</div>'


def hint(words: str) -> str:
    return prose(words, "hint")


def answer(words: str, small_print: str = "", *, badge: str = "") -> str:
    """The sentence that says what a result shows. `badge` is HTML."""
    rest = f' <span class="qw-aside">{explained(escape(small_print))}</span>' if small_print else ""
    return f'<div class="qw-answer">{explained(escape(words))}{rest} {badge}</div>'


def instruction(words: str) -> str:
    """What to do next, with any command in backticks."""
    return f'<div class="qw-instruction">{_sentence(words)}</div>' if words else ""


def folded(title: str, html: str) -> str:
    return f'<details class="qw-folded"><summary>{escape(title)}</summary>{html}</details>' if html else ""


def empty(words: str) -> str:
    """What stands in for a result that does not exist yet."""
    return text(words, "empty")


def badge(words: str, tone: str = "plain") -> str:
    return f'<span class="qw-badge qw-{tone}">{escape(words)}</span>'


def colour_class(colour: int) -> str:
    return f"qw-colour-{slot(colour)}"


def model_name(name: str, colour: int) -> str:
    return f'<span class="qw-name {colour_class(colour)}">{escape(name)}</span>'


def _sentence(words: str) -> str:
    """Messages are written for terminals too, so they put a command or a key in backticks."""
    return re.sub(r"`([^`\n]+)`", r"<code>\1</code>", explained(escape(for_the_screen(words))))


def notices(messages: Iterable[str], tone: str = "warning") -> str:
    unique = dict.fromkeys(messages)
    return "".join(f'<div class="qw-message qw-{tone}">{_sentence(message)}</div>' for message in unique)


def error(problem: BaseException) -> str:
    """Our own errors carry a remedy. Any other is a surprise, so it comes with its traceback, folded."""
    if isinstance(problem, QWorkbenchError):
        cause, remedy, details = problem.cause, problem.remedy, ""
    else:
        cause = f"{type(problem).__name__}: {first_line(problem)}"
        remedy = "qworkbench did not expect this. If it happens again, report it with the traceback."
        trace = escape("".join(traceback.format_exception(problem)))
        details = f"<details><summary>Traceback</summary><pre>{trace}</pre></details>"
    body = f"<strong>{_sentence(cause)}</strong><div>{_sentence(remedy)}</div>{details}"
    return f'<div class="qw-message qw-error" role="alert">{body}</div>'


def tiles(*facts: tuple[str, str, str]) -> str:
    """Headline figures, each a (label, value, small print)."""
    cells = "".join(
        f"<div>{prose(label, 'label')}{text(value, 'value')}{hint(detail)}</div>" for label, value, detail in facts
    )
    return f'<div class="qw-tiles">{cells}</div>'


def table(content: Table, colours: Mapping[str, int]) -> str:
    """A result's table. A model's name in the first column gets its colour."""
    head = "".join(f"<th>{explained(escape(cell))}</th>" for cell in content.header)
    body = ""
    for name, *cells in content.rows:
        rest = "".join(f"<td>{escape(cell)}</td>" for cell in cells)
        body += f"<tr><td>{model_name(name, colours[name]) if name in colours else escape(name)}</td>{rest}</tr>"
    return f'<table class="qw-table"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'


def result(shown: Any) -> str:
    """A result's table, with its notes in small print and its notices in full."""
    content, warnings = shown.table(), getattr(shown, "notices", ())
    notes = "".join(hint(note) for note in content.notes if note not in warnings)
    return table(content, getattr(shown, "colours", {})) + notes + notices(warnings)


def bar(fraction: float | None) -> str:
    """A progress bar. With None it only shows that something is going on."""
    if fraction is None:
        return '<div class="qw-bar qw-endless" role="progressbar"><div></div></div>'
    percent = f"{100 * min(fraction, 1):.1f}"
    fill = f'<div style="width:{percent}%"></div>'
    return f'<div class="qw-bar" role="progressbar" aria-valuenow="{percent}">{fill}</div>'


_STRING_OR_COMMENT = re.compile(r"""('(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*"|#.*)""")


def python(source: str) -> str:
    coloured = ""
    for index, part in enumerate(_STRING_OR_COMMENT.split(source)):
        kind = "comment" if part.startswith("#") else "string"
        coloured += f'<span class="qw-{kind}">{escape(part)}</span>' if index % 2 else escape(part)
    return coloured


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
