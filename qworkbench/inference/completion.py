"""A request in text: what each token adds to the reply, and the strings that end it."""

import math
import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from transformers import PreTrainedModel

from qworkbench.core.errors import TextError
from qworkbench.data.conversations import Message
from qworkbench.data.pieces import Pieces
from qworkbench.inference.engine import Engine
from qworkbench.inference.generation import Sampling, stop_ids
from qworkbench.inference.request import Drawn, Request
from qworkbench.models.images import ImageWindow
from qworkbench.models.loaded import LoadedModel


@dataclass(frozen=True)
class Completion:
    """What to write.

    messages: the conversation that a chat template made `prompt_ids` of. Without it, or if it `runs_on`, the text
        continues the prompt's.
    stop_texts, stop_runs: strings, and runs of token ids, that end it. They stay in the text unless `cuts_stop_text`.
    rivals: how many of the likeliest tokens to report beside each one. With None, a token has no `logprob` either.
    """

    prompt_ids: Sequence[int]
    sampling: Sampling
    messages: Sequence[Message] = ()
    runs_on: bool = False
    stop_texts: Sequence[str] = ()
    stop_runs: Sequence[list[int]] = ()
    cuts_stop_text: bool = False
    ignores_stop_token: bool = False
    shows_stop_token: bool = False
    shows_special_tokens: bool = False
    rivals: int | None = None


@dataclass(frozen=True)
class Token:
    """`text` is what it adds to the reply. Log-probabilities are the model's own, before any logits processor."""

    id: int
    text: str
    finish: str | None
    logprob: float = math.nan
    rivals: tuple[tuple[int, float], ...] = ()


class TextRequest(Request):
    """`last` is its newest token."""

    last: Token

    def __init__(self, loaded: LoadedModel, asked: Completion) -> None:
        super().__init__(asked.prompt_ids, asked.sampling, stop_ids(loaded), asked.messages, asked.rivals)
        # It would fail a whole step, and so the requests beside it. A model replaces an image's tokens itself.
        if not isinstance(self.prompt, ImageWindow) and (token := max(self.ids)) >= loaded.vocabulary:
            raise TextError(
                f"{loaded.name} has no embedding for {loaded.tokenizer.decode([token])!r}, which its tokenizer has.",
                "Leave that out of the prompt.",
            )
        if asked.ignores_stop_token:  # the sampler still knows them, for its logits processors
            self.stops = ()
        after = self.ids if asked.runs_on or not asked.messages else ()
        self._asked, self._tokenizer = asked, loaded.tokenizer
        self._pieces = Pieces(loaded.tokenizer, after, special=asked.shows_special_tokens)
        self._watch = _StopTexts(asked.stop_texts, asked.cuts_stop_text)

    def append(self, drawn: Drawn) -> None:
        super().append(drawn)
        written = len(self.ids) - len(self.prompt)
        if any(len(run) <= written and self.ids[-len(run) :] == run for run in self._asked.stop_runs):
            self.finish = "stop"
        if drawn.id in self.stops:
            piece = self._pieces.rest() + (self._tokenizer.decode([drawn.id]) if self._asked.shows_stop_token else "")
        else:
            piece = self._pieces.add(drawn.id, last=self.finish is not None)
        piece, found = self._watch.passed(piece, last=self.finish is not None)
        self.finish = "stop" if found else self.finish
        self.last = Token(drawn.id, piece, self.finish, drawn.logprob, drawn.rivals)


class Turn(NamedTuple):
    tokens: list[Token]
    seconds: float
    path: str
    path_note: str


def turns(
    loaded: LoadedModel, asked: Completion, at_once: int, name: str, original: PreTrainedModel | None = None
) -> Generator[Turn, None, None]:
    """One completion by itself, a few tokens at a time. `name` and `original` help to explain a NaN."""
    with Engine(loaded, name=name, original=original) as engine:
        engine.add(request := TextRequest(loaded, asked))
        # The first token reads the prompt and the second prepares kernels, so they have a turn to themselves.
        count = min(at_once, 2)
        while True:
            tokens: list[Token] = []
            began = time.perf_counter()
            while len(tokens) < count and not request.finish:
                if engine.step_or_raise():
                    tokens.append(request.last)
            turn, count = Turn(tokens, time.perf_counter() - began, request.path, request.path_note), at_once
            if request.finish:
                break
            yield turn
    yield turn  # only now, so that the decoder is back with its model


class _StopTexts:
    """Looks for strings that may span tokens. To cut one off, whatever might be its start has to be held back."""

    def __init__(self, stops: Sequence[str], cuts: bool) -> None:
        self._stops, self._cuts = stops, cuts
        self._tail = ""  # the end of the text, as far back as it might be the start of a stop

    def passed(self, piece: str, last: bool) -> tuple[str, bool]:
        """The text that can be sent now, and whether a stop has appeared."""
        text = self._tail + piece
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            return text[: min(found)] if self._cuts else piece, True
        doubtful = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        safe = len(text) if last else next(doubtful, len(text))
        self._tail = text[safe:]
        return text[:safe] if self._cuts else piece, False
