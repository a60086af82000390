"""The one thread that runs the model. Its engine writes all requests' answers together."""

import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any

from qworkbench.inference.completion import Completion, TextRequest, Token
from qworkbench.inference.echo import Echo, Echoer
from qworkbench.inference.engine import MOST_AT_ONCE, Engine
from qworkbench.models.loaded import LoadedModel

# Who asked, the index of one of their answers, and its next token or what went wrong.
Arrival = tuple[Any, int, Token | Exception]


class ModelThread:
    """`deliver` is called on that thread, with all that a step has written."""

    def __init__(self, loaded: LoadedModel, deliver: Callable[[Sequence[Arrival]], object]) -> None:
        self._loaded, self._deliver, self._echoer = loaded, deliver, Echoer(loaded)
        # Who asked, and for what: nothing, if they have left. None ends the thread.
        self._orders: SimpleQueue[tuple[Any, Sequence[Completion]] | None] = SimpleQueue()
        self._owners: dict[Any, tuple[Any, int]] = {}  # by the engine's request
        self._thread = threading.Thread(target=self._run, name="model", daemon=True)
        self._thread.start()

    def start(self, owner: Any, completions: Sequence[Completion]) -> None:
        self._orders.put((owner, completions))

    def cancel(self, owner: Any) -> None:
        self._orders.put((owner, ()))

    def close(self) -> None:
        self._orders.put(None)
        self._thread.join()

    def _run(self) -> None:
        """The decoder is back with its model whenever there is nothing to write."""
        while (order := self._orders.get()) is not None:
            try:
                with Engine(self._loaded, conversations=MOST_AT_ONCE, chunked=True) as engine:
                    self._obey(engine, *order)
                    while engine:
                        if self._orders.empty():
                            self._step(engine)
                        elif (order := self._orders.get()) is None:
                            return
                        else:
                            self._obey(engine, *order)
            except Exception as error:  # no one request's fault, but the next may fare better
                self._deliver([(*place, error) for place in self._owners.values()])
                self._owners.clear()

    def _obey(self, engine: Engine, owner: Any, completions: Sequence[Completion]) -> None:
        for request in [request for request, (whose, _) in self._owners.items() if whose is owner]:
            engine.cancel(request)
            del self._owners[request]
        try:
            for index, asked in enumerate(completions):
                if isinstance(asked, Echo):
                    self._deliver([(owner, index, token) for token in self._echoer.tokens(asked)])
                if not isinstance(asked, Echo) or asked.goes_on:
                    self._owners[engine.add(TextRequest(self._loaded, asked))] = (owner, index)
        except Exception as error:  # it is this request's alone
            self._deliver([(owner, 0, error)])

    def _step(self, engine: Engine) -> None:
        requests: list[Any] = engine.step()
        self._deliver([(*self._owners[request], request.error or request.last) for request in requests])
        for request in requests:
            if request.error or request.finish:
                del self._owners[request]
