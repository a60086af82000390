"""Requests take a place here, and get their tokens from the model's thread. The server's own thread is always free."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext

from qworkbench.inference.completion import Completion, Token
from qworkbench.serve.model import Served
from qworkbench.serve.model_thread import Arrival, ModelThread

LONG_BODY = 2**14  # bytes. A shorter one is tokenized in a few milliseconds


class Refusal(Exception):
    """A request that ends with this HTTP status, though nothing is wrong with its fields."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class QueuedRequest:
    """A request's place in line. Tokens pile up here, so a client that reads slowly does not hold the model."""

    def __init__(self, answers: int) -> None:
        self.unfinished = answers
        self.arrivals: asyncio.Queue[tuple[int, Token] | Exception] = asyncio.Queue()

    async def next(self) -> tuple[int, Token]:
        """The next token, and the index of the answer that it belongs to."""
        if isinstance(arrival := await self.arrivals.get(), Exception):
            raise arrival
        return arrival


class RequestQueue:
    """It belongs to the event loop, and so needs no lock."""

    def __init__(self, served: Served) -> None:
        self._served = served
        self._thread: ModelThread | None = None
        self._work: set[QueuedRequest] = set()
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
        if self._thread is None:
            loop = asyncio.get_running_loop()
            self._thread = ModelThread(self._served.loaded, lambda new: loop.call_soon_threadsafe(self._deliver, new))
        self._thread.start(queued := QueuedRequest(len(completions)), completions)
        self._work.add(queued)
        return queued

    def leave(self, queued: QueuedRequest, reason: Exception) -> None:
        """If the model is writing for this request, it stops after the step in hand."""
        if self._thread and queued in self._work:
            self._thread.cancel(queued)
            self._work.remove(queued)
            queued.arrivals.put_nowait(reason)

    async def close(self) -> None:
        self._closed = True
        for queued in list(self._work):
            self.leave(queued, Refusal(503, "The server is stopping."))
        if self._thread:
            await asyncio.to_thread(self._thread.close)

    def _deliver(self, arrivals: Sequence[Arrival]) -> None:
        for queued, index, arrival in arrivals:
            if isinstance(arrival, Exception):
                self.leave(queued, arrival)
                continue
            queued.unfinished -= bool(arrival.finish)
            if not queued.unfinished:  # the place is free by the time that the client hears, and asks again
                self._work.discard(queued)
            queued.arrivals.put_nowait((index, arrival))
