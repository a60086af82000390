"""The one token loop, with continuous batching (Yu et al., "Orca", 2022).

A step reads every weight whether it serves one sequence or many. So each step gives all running requests their next
token, and requests join and leave between steps.
"""

import sys
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from transformers import PreTrainedModel

from qworkbench.hardware.devices import explaining_memory_errors, free_memory
from qworkbench.inference.decoder import Decoder, Slot
from qworkbench.inference.decoder_choice import choose_decoder, state_of
from qworkbench.inference.families import fixed_rope_length
from qworkbench.inference.image_decoder import ImageDecoder
from qworkbench.inference.request import Request, draw
from qworkbench.models.finite import non_finite_error
from qworkbench.models.images import ImageWindow
from qworkbench.models.loaded import LoadedModel

MOST_AT_ONCE = 32
CACHE_SHARE = 0.5  # of the memory that is free


@dataclass
class _Kept:
    """Between engines: a decoder, the state of the model that it was made for, and conversations that it has read."""

    decoder: Decoder
    state: tuple[Any, ...]
    idle: list[tuple[Sequence[Any], Slot]] = field(default_factory=list)


class Engine:
    """It has the model's decoder to itself until its `with` ends, and the model must not be changed meanwhile.

    most: how many requests run together. More wait, and so do those whose caches would not fit in memory.
    conversations: how many caches to keep for later turns, counting those in use.
    chunked: whether to read a prompt a chunk at a step, so that a long one does not stall the other requests.
    name, original: they help to explain a NaN.
    """

    def __init__(
        self,
        loaded: LoadedModel,
        *,
        most: int = MOST_AT_ONCE,
        conversations: int = 1,
        chunked: bool = False,
        name: str | None = None,
        original: PreTrainedModel | None = None,
    ) -> None:
        self._loaded, self._name, self._original = loaded, name or loaded.name, original
        self._most, self._conversations, self._chunked = most, conversations, chunked
        self._waiting: deque[Request] = deque()
        self._running: dict[Request, tuple[Decoder, Slot]] = {}
        self._apart: set[Request] = set()
        self._fixed_rope_length = fixed_rope_length(loaded.model)
        self._kept: _Kept | None = None
        self._budget: float | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for request in [*self._waiting, *self._running]:
            self.cancel(request)
        if self._kept:
            self._kept.decoder.trim()
            self._loaded.kept[:] = [self._kept]

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    @property
    def decoder(self) -> Decoder:
        """The one for a prompt of text. It is chosen on first use, and again if the model has changed."""
        return self._borrowed().decoder

    def add(self, request: Request) -> Request:
        self._waiting.append(request)
        return request

    def cancel(self, request: Request) -> None:
        self._apart.discard(request)
        if request in self._running:
            decoder, slot = self._running.pop(request)
            decoder.close(slot)
        elif request in self._waiting:
            self._waiting.remove(request)

    def step(self) -> list[Request]:
        """Returns the requests that gained a token, or an `error`. An error ends only those whose work raised it."""
        with explaining_memory_errors("Shorten the prompt."):
            self._make_room()
            self._admit()
        changed: list[Request] = []
        for decoder, feeds in self._passes():
            said = "conversation" if all(request.messages for request in feeds) else "prompt"
            try:
                with explaining_memory_errors(f"Shorten the {said}."):
                    changed += self._advance(decoder, feeds)
            except Exception as error:
                for request in reversed(feeds):
                    if len(feeds) == 1:
                        request.error = error
                        changed.append(request)
                    else:  # nobody knows whose it is, so each is read again by itself
                        self.cancel(request)
                        self._waiting.appendleft(request)
                        self._apart.add(request)
        self._apart.difference_update(changed)
        for request in changed:
            if request.error or request.finish:
                self._retire(request)
        return changed

    def step_or_raise(self) -> list[Request]:
        """For a caller to whom all the requests belong."""
        for request in (changed := self.step()):
            if request.error:
                raise request.error
        return changed

    def _passes(self) -> Iterator[tuple[Decoder, dict[Request, list[int]]]]:
        """One for each decoder, and one for each request that was in a pass that failed."""
        for decoder, feeds in self._feeds().items():
            apart = [{request: feeds.pop(request)} for request in [*feeds] if request in self._apart]
            yield from ((decoder, each) for each in (feeds, *apart) if each)

    def _feeds(self) -> dict[Decoder, dict[Request, list[int]]]:
        """The last token of each request that is writing, and prompts up to about a chunk, the shortest first."""
        feeds: dict[Decoder, dict[Request, list[int]]] = {}
        unread = {request: request.ids[len(slot.tokens) :] for request, (_, slot) in self._running.items()}
        prompt_tokens = 0
        for request in sorted(unread, key=lambda request: len(unread[request])):
            decoder, _ = self._running[request]
            chunk = decoder.chunk if self._chunked else sys.maxsize
            # A chunk is never cut to fit, so a prompt is read in the same pieces whatever else is running.
            if prompt_tokens < chunk:
                tokens = feeds.setdefault(decoder, {})[request] = unread[request][:chunk]
                prompt_tokens += len(tokens) if len(tokens) > 1 else 0
        return feeds

    def _advance(self, decoder: Decoder, feeds: dict[Request, list[int]]) -> list[Request]:
        slots = {request: self._running[request][1] for request in feeds}
        logits = dict(zip(feeds, decoder.forward([(slots[each], feeds[each]) for each in feeds]), strict=True))
        ready = [request for request in feeds if len(slots[request].tokens) == len(request.ids)]
        for request, drawn in zip(ready, draw(ready, [logits[each] for each in ready]) if ready else (), strict=True):
            request.path, request.path_note = decoder.path, decoder.note
            if drawn is None:
                ids = torch.tensor([request.ids])
                request.error = non_finite_error(self._name, self._loaded.model, ids, self._original)
            else:
                request.append(drawn)
        return ready

    def _retire(self, request: Request) -> None:
        decoder, slot = self._running.pop(request)
        if self._kept and decoder is self._kept.decoder and request.messages and not request.error:
            self._kept.idle.append((request.messages, slot))
        else:
            decoder.close(slot)

    def _admit(self) -> None:
        while self._waiting and len(self._running) < self._most and self._fit([*self._running, self._waiting[0]]):
            self._running[self._waiting[0]] = self._seat(self._waiting[0])
            self._waiting.popleft()
            self._drop_idle()

    def _seat(self, request: Request) -> tuple[Decoder, Slot]:
        model = self._loaded.model
        if isinstance(request.prompt, ImageWindow):
            decoder: Decoder = ImageDecoder(model, request.prompt)
        elif len(request.ids) > self._fixed_rope_length:
            decoder = choose_decoder(model, len(request.ids))
        else:
            decoder, idle = self.decoder, self._borrowed().idle
            # Only a conversation that goes on gets its cache back, so asking twice gives one answer.
            earlier = [each for each in idle if _goes_on(each[0], request.messages)]
            if earlier:
                idle.remove(best := max(earlier, key=lambda each: _shared(each[1].tokens, request.ids)))
                decoder.rewind(best[1], _shared(best[1].tokens, request.ids[:-1]))  # the last is read for its logits
                return decoder, best[1]
        return decoder, decoder.open()

    def _make_room(self) -> None:
        """A request that has outgrown its decoder, or the memory, goes back in line. Its tokens are read again."""
        for request, (decoder, slot) in list(self._running.items()):
            if len(slot.tokens) == self._fixed_rope_length and self._kept and decoder is self._kept.decoder:
                self.cancel(request)
                self._waiting.appendleft(request)
        while not self._fit(list(self._running)):
            self.cancel(newest := next(reversed(self._running)))
            self._waiting.appendleft(newest)
        self._drop_idle()

    def _drop_idle(self) -> None:
        if not (kept := self._kept):
            return
        most = self._conversations if kept.decoder.idle_slots_are_free else 1
        while kept.idle and (
            len(kept.idle) + len(self._running) > most
            or not self._fit(list(self._running), [len(slot.tokens) for _, slot in kept.idle])
        ):
            kept.decoder.close(kept.idle.pop(0)[1])

    def _fit(self, requests: Sequence[Request], idle: Sequence[int] = ()) -> bool:
        """Whether their caches fit in memory together. One alone is always tried."""
        if len(requests) + len(idle) <= 1:
            return True
        if self._budget is None:
            self._budget = CACHE_SHARE * free_memory(self._loaded.model.device)
        return self.decoder.cache_bytes([*idle, *(len(request.ids) for request in requests)]) <= self._budget

    def _borrowed(self) -> _Kept:
        if self._kept is None:
            state = state_of(self._loaded.model)
            try:
                kept = self._loaded.kept.pop()
            except IndexError:
                kept = None
            self._kept = kept if kept and kept.state == state else _Kept(choose_decoder(self._loaded.model), state)
        return self._kept


def _goes_on(before: Sequence[Any], messages: Sequence[Any]) -> bool:
    return len(before) < len(messages) and list(messages[: len(before)]) == list(before)


def _shared(a: Sequence[int], b: Sequence[int]) -> int:
    """How many tokens they begin with in common."""
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
