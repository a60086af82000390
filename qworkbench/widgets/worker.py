"""One background thread does the widgets' work, so that the page stays alive and Stop is heard.

A click only queues a task. Work that is a generator goes to the back of the queue at each `yield`, so a
long job takes turns with short ones.

Some hosts show no updates from a thread. In the blocking mode there is none: a click does the work itself.
"""

import os
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from typing import cast

from qworkbench.core.errors import Cancelled, SettingError
from qworkbench.core.progress import OnProgress, Progress

Work = Callable[[OnProgress], Iterator[None] | None]

# Jupyter drops messages past 1000 a second, the last one too, so progress is thinned out here.
SECONDS_BETWEEN_UPDATES = 0.1
BLOCKING = "QWORKBENCH_BLOCKING"


def is_blocking() -> bool:
    """Colab is such a host, so there it is on unless the variable turns it off."""
    if asked := os.environ.get(BLOCKING, "").strip().lower():
        if asked not in ("0", "1", "false", "true"):
            raise SettingError(f"{BLOCKING} cannot be {asked!r}.", "Set it to 1 or 0.")
        return asked in ("1", "true")
    return "google.colab" in sys.modules


class Task:
    """`work` gets a progress callback, which raises `Cancelled` once the task has been stopped.

    `on_update` hears of the start and of some of the progress; `on_end` comes exactly once.
    """

    def __init__(
        self, label: str, work: Work, on_update: Callable[["Task"], None], on_end: Callable[["Task"], None]
    ) -> None:
        self.label = label
        self.started = False
        self.stopping = False
        self.progress: Progress | None = None
        self.error: BaseException | None = None
        self._steps = self._walk(work)
        self._on_update = on_update
        self._on_end = on_end
        self._first = (0.0, 0.0)  # the time, and the units done, when progress was first heard
        self._updated = -SECONDS_BETWEEN_UPDATES

    @property
    def seconds_left(self) -> float | None:
        since, done_then = self._first
        if self.progress is None or self.progress.done <= done_then:
            return None
        pace = (time.monotonic() - since) / (self.progress.done - done_then)
        return pace * (self.progress.total - self.progress.done)

    def advance(self) -> bool:
        """Work until the next `yield`. Returns whether there is more to do."""
        try:
            self._check()
            next(self._steps)
        except StopIteration:
            return False
        except KeyboardInterrupt:  # it reaches work only in the blocking mode, where it stands in for Stop
            self.error = Cancelled(f"{self.label} was stopped.")
            return False
        except BaseException as error:  # whatever it is, the panel shows it and the thread lives on
            self.error = error
            return False
        return True

    def end(self) -> None:
        self._on_end(self)

    def _walk(self, work: Work) -> Iterator[None]:
        self.started = True
        self._on_update(self)
        yield from work(self._report) or ()

    def _report(self, event: Progress) -> None:
        now = time.monotonic()
        if self.progress is None or self.progress.task != event.task:
            self._first = (now, event.done)
        self.progress = event
        self._check()
        if now - self._updated >= SECONDS_BETWEEN_UPDATES:
            self._on_update(self)
            self._updated = time.monotonic()

    def _check(self) -> None:
        if self.stopping:
            raise Cancelled(f"{self.label} was stopped.")


class Worker:
    def __init__(self) -> None:
        self._queue: deque[Task] = deque()
        self._changed = threading.Condition()
        self._working = False
        self._thread: threading.Thread | None = None
        self.blocking = False  # as it was when work was last queued

    def submit(self, task: Task) -> None:
        with self._changed:
            self.blocking = is_blocking()
            self._queue.append(task)
            if self._thread is None and not self.blocking:
                self._thread = threading.Thread(target=self._serve, name="qworkbench", daemon=True)
                self._thread.start()
            self._changed.notify_all()

    def catch_up(self) -> None:
        """In the blocking mode, do all that is queued, on this thread. From inside some work, it does nothing."""
        while task := self._take(lambda: self.blocking, timeout=0):
            self._take_turn(task)

    def stop(self, task: Task) -> None:
        """A waiting task ends now. A running one ends when it next reports progress."""
        with self._changed:
            task.stopping = True
            if task not in self._queue:
                return
            self._queue.remove(task)
            self._changed.notify_all()
        task.advance()  # raises Cancelled inside, before any work
        task.end()

    def wait(self, timeout: float | None = None) -> bool:
        """Block until no work is left. Returns False if the time ran out first."""
        with self._changed:
            return self._changed.wait_for(lambda: not (self._queue or self._working), timeout)

    def _serve(self) -> None:
        while True:
            self._take_turn(cast(Task, self._take(lambda: not self.blocking, timeout=None)))

    def _take(self, is_ours: Callable[[], bool], timeout: float | None) -> Task | None:
        with self._changed:
            if not self._changed.wait_for(lambda: is_ours() and self._queue and not self._working, timeout):
                return None
            self._working = True
            return self._queue.popleft()

    def _take_turn(self, task: Task) -> None:
        more = False
        try:
            if not (more := task.advance()):
                task.end()
        except Exception:  # the panel could not even show an error; other panels still need this thread
            traceback.print_exc()
        finally:
            with self._changed:
                if more:
                    self._queue.append(task)
                self._working = False
                self._changed.notify_all()


WORKER = Worker()
