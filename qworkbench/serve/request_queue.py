"""Requests wait in line for the one thread that runs the model, so that the server's own thread is always free."""

import asyncio
import threading
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, nullcontext

from qworkbench.inference.completion import Completion, Token
from qworkbench.serve.model import Served

LONG_BODY = 2**14  # bytes. A shorter one is tokenized in a few milliseconds


class Refusal(Exception):
    """A request that ends with this HTTP status, though nothing is wrong with its fields."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class QueuedRequest:
    """A request's place in line. Tokens pile up here, so a client that reads slowly does not hold the model."""

    def __init__(self) -> None:
        self.left = threading.Event()
        self.arrivals: asyncio.Queue[tuple[int, Token] | Exception] = asyncio.Queue()

    async def next(self) -> tuple[int, Token]:
        """The next token, and the index of the answer that it belongs to."""
        if isinstance(arrival := await self.arrivals.get(), Exception):
            raise arrival
        return arrival


class RequestQueue:
    """Only `_write` runs on the model's thread. The rest belongs to the event loop, and so needs no lock."""

    def __init__(self, served: Served) -> None:
        self._served = served
        self._thread = ThreadPoolExecutor(1, "model")
        self._work: dict[QueuedRequest, asyncio.Future[None]] = {}
        self._being_read = 0
        self._long_bodies = asyncio.Lock()
        self._closed = False

    def __len__(self) -> int:
        return self._being_read + len(self._work)

    def check_room(self) -> None:
        if self._closed:
            raise Refusal(503, "The server is stopping.")
        if len(self) >= self._served.limits.requests:
            raise Refusal(503, f"The server is busy: it has {len(self)} requests, which is its limit. Try again soon.")

    @asynccontextmanager
    async def reading(self, size: int) -> AsyncIterator[None]:
        """A request holds its place while it is tokenized. Long ones take turns, and short ones pass them."""
        self.check_room()
        self._being_read += 1
        try:
            async with self._long_bodies if size > LONG_BODY else nullcontext():
                if self._closed:
                    raise Refusal(503, "The server is stopping.")
                yield
        finally:
            self._being_read -= 1

    def join(self, completions: Sequence[Completion]) -> QueuedRequest:
        self.check_room()
        queued, loop = QueuedRequest(), asyncio.get_running_loop()
        self._work[queued] = loop.run_in_executor(self._thread, self._write, completions, queued, loop)
        return queued

    def leave(self, queued: QueuedRequest, reason: Refusal) -> None:
        """If the model is writing for this request, it stops after the token in hand."""
        if (work := self._work.pop(queued, None)) is not None:
            queued.left.set()
            work.cancel()
            queued.arrivals.put_nowait(reason)

    async def close(self) -> None:
        self._closed = True
        for queued in list(self._work):
            self.leave(queued, Refusal(503, "The server is stopping."))
        await asyncio.to_thread(self._thread.shutdown)

    def _write(self, completions: Sequence[Completion], queued: QueuedRequest, loop: asyncio.AbstractEventLoop) -> None:
        try:
            for index, completion in enumerate(completions):
                with closing(self._served.tokens(completion)) as tokens:
                    for token in tokens:
                        if queued.left.is_set():
                            return
                        last = bool(token.finish) and index == len(completions) - 1
                        loop.call_soon_threadsafe(self._deliver, queued, (index, token), last)
        except Exception as error:  # it is this request's alone
            loop.call_soon_threadsafe(self._deliver, queued, error, True)

    def _deliver(self, queued: QueuedRequest, arrival: tuple[int, Token] | Exception, last: bool) -> None:
        if last:  # the place is free by the time that the client hears, and asks again
            self._work.pop(queued, None)
        queued.arrivals.put_nowait(arrival)
