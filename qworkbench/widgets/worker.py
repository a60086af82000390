"""One background thread does the widgets' work, so that the page stays alive and Stop is heard.

A click only queues a task. Work that is a generator goes to the back of the queue at each `yield`, so a
long job takes turns with short ones.
"""

import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator

from qworkbench.errors import Cancelled
from qworkbench.progress import OnProgress, Progress

Work = Callable[[OnProgress], Iterator[None] | None]

# Jupyter drops messages past 1000 a second, the last one too, so progress is thinned out here.
SECONDS_BETWEEN_UPDATES = 0.1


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

    def submit(self, task: Task) -> None:
        with self._changed:
            self._queue.append(task)
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="qworkbench", daemon=True)
                self._thread.start()
            self._changed.notify_all()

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
            self._take_turn()

    def _take_turn(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._queue)
            task, self._working = self._queue.popleft(), True
        more = task.advance()
        if not more:
            try:
                task.end()
            except Exception:  # the panel could not even show an error; other panels still need this thread
                traceback.print_exc()
        with self._changed:
            if more:
                self._queue.append(task)
            self._working = False
            self._changed.notify_all()


WORKER = Worker()
