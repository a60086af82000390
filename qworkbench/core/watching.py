"""Hear how far the fetching, loading or writing of a model has got, so that it can be shown and stopped.

That work runs through libraries that take no callback, only bars. So the callback is kept by the thread, and they
are given bars that report to it.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import ContextVar
from operator import length_hint
from typing import Any, TypeVar

from tqdm import tqdm

from qworkbench.core.errors import Cancelled
from qworkbench.core.files import MEGABYTE
from qworkbench.core.progress import OnProgress, Progress, reporting

Result = TypeVar("Result")
SECONDS_BETWEEN_LOOKS = 0.1

_REPORT: ContextVar[OnProgress | None] = ContextVar("report", default=None)


class _Stopped(BaseException):
    """Carries what a callback raised past the handlers that would take it for a fault of the model's."""


@contextmanager
def watching(progress: OnProgress | None) -> Iterator[None]:
    """Within this, this thread's loading reports to `progress`, and stops if that raises."""
    if progress is None:
        yield
        return
    with reporting(progress) as report:

        def carefully(event: Progress) -> None:
            try:
                report(event)
            except Exception as error:
                raise _Stopped from error

        token = _REPORT.set(carefully)
        try:
            yield
        except _Stopped as stopped:
            raise stopped.__cause__ from None  # type: ignore[misc]
        finally:
            _REPORT.reset(token)


def reported(items: Iterable[Result], task: str, total: int | None = None) -> Iterator[Result]:
    """`total` is for items that have no length. It may be a guess."""
    report, total = _REPORT.get(), length_hint(items) if total is None else total
    for done, item in enumerate(items):
        if report:
            report(Progress(task, done, max(total, done), "tensors"))
        yield item


def quiet_bar(bar: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """In place of one of transformers' bars."""
    if _REPORT.get() and arguments and hasattr(arguments[0], "__len__"):
        arguments = (reported(arguments[0], options.get("desc", "Loading")), *arguments[1:])
    return bar(*arguments, **{**options, "disable": True})


def fetched(name: str, fetch: Callable[..., Result]) -> Result:
    """Call a function of the hub's that takes `tqdm_class`. It runs on a thread, since it may wait long for bytes."""
    if (report := _REPORT.get()) is None:
        return fetch()
    bars: list[Any] = []
    outcome: Future[Result] = Future()
    given_up = threading.Event()

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(total=options.get("total"), initial=options.get("initial", 0), disable=True)
            bars.append(self)

        def update(self, n: float | None = 1) -> None:
            if given_up.is_set():
                raise Cancelled(f"The download of {name} was stopped.")
            self.n += n or 0

    def run() -> None:
        try:
            outcome.set_result(fetch(tqdm_class=Bar))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        while not wait([outcome], SECONDS_BETWEEN_LOOKS).done:
            done, total = (bars[0].n, bars[0].total or 0) if bars else (0, 0)
            report(Progress(f"Fetching {name}", done / MEGABYTE, round(total / MEGABYTE), "MB"))
    finally:
        given_up.set()
    return outcome.result()
