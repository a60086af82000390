"""Long work reports to a callback, and stops when that callback raises `Cancelled`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from qworkbench.core.errors import SettingError

# A log file keeps every drawing of a bar, so it gets few.
SECONDS_BETWEEN_DRAWINGS = {"screen": 0.1, "log": 5.0}


@dataclass(frozen=True)
class Progress:
    """`done` of `total` units of a task. There may be a `partial` result so far, and a `note` that sums it up."""

    task: str
    done: float
    total: int
    unit: str
    partial: Any = None
    note: str = ""


OnProgress = Callable[[Progress], None]


def silent(event: Progress) -> None:
    """The callback that shows nothing."""


@contextmanager
def reporting(callback: OnProgress | None, *, delay: float = 1.0) -> Iterator[OnProgress]:
    """Yield the caller's callback. Without one, draw a bar on standard error after `delay` seconds."""
    if callback is not None:
        if not callable(callback):
            raise SettingError(f"progress cannot be {callback!r}.", "Give a function, such as `lambda event: None`.")
        yield callback
        return
    bars: dict[str, tqdm] = {}  # at most one, by its task

    def draw(event: Progress) -> None:
        for task in bars.keys() - {event.task}:  # the next task has begun, so this one is done
            bars[task].update((bars[task].total or 0) - bars[task].n)
            bars.pop(task).close()
        bar = bars[event.task] = bars[event.task] if bars else _bar(event, delay)
        bar.set_postfix_str(event.note, refresh=False)
        bar.update(event.done - bar.n)

    try:
        yield draw
    finally:
        for bar in bars.values():
            bar.close()


def _bar(event: Progress, delay: float) -> tqdm:
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    on_screen = sys.stderr.isatty() or in_notebook
    return tqdm(
        file=sys.stdout if in_notebook else sys.stderr,  # a notebook paints standard error red
        desc=event.task,
        total=event.total,
        unit=event.unit,
        delay=delay,
        mininterval=SECONDS_BETWEEN_DRAWINGS["screen" if on_screen else "log"],
        smoothing=0,  # steps are uneven, so time left goes by the mean rate
        bar_format="{l_bar}{bar}| {n:.0f}/{total} {unit} [{elapsed}<{remaining}{postfix}]",
    )
