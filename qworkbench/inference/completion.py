"""The one token loop. A chat takes a few tokens at a time from it, and a server one, with its odds."""

import math
import time
from collections.abc import Generator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor
from transformers import PreTrainedModel

from qworkbench.data.conversations import Message
from qworkbench.data.pieces import Pieces
from qworkbench.hardware.devices import explaining_memory_errors
from qworkbench.inference.decoder import Decoder
from qworkbench.inference.decoder_choice import borrowed_decoder
from qworkbench.inference.generation import BadLogits, Sampler, Sampling, stop_ids
from qworkbench.inference.image_decoder import ImageDecoder
from qworkbench.models.finite import non_finite_error
from qworkbench.models.images import ImageWindow
from qworkbench.models.loaded import LoadedModel

LEAST_LOGPROB = -9999.0  # JSON has no minus infinity


@dataclass(frozen=True)
class Completion:
    """What to write.

    messages: the conversation that a chat template made `prompt_ids` of. Without it, or if it `runs_on`, the text
        continues the prompt's.
    stop_texts, stop_runs: strings, and runs of token ids, that end it. They stay in the text unless `cuts_stop_text`.
    rivals: how many of the likeliest tokens to report beside each one.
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
    rivals: int = 0


@dataclass(frozen=True)
class Token:
    """`text` is what it adds to the reply. Log-probabilities are the model's own, before any logits processor."""

    id: int
    text: str
    finish: str | None
    logprob: float = math.nan
    rivals: tuple[tuple[int, float], ...] = ()


class Turn(NamedTuple):
    tokens: list[Token]
    seconds: float
    decoder: Decoder
    logits: Tensor  # for the last token


def complete(loaded: LoadedModel, asked: Completion) -> Generator[Token, None, None]:
    """Each token, with its odds."""
    with closing(turns(loaded, asked, 1, loaded.name)) as each:
        for (token,), _, _, logits in each:
            log_odds = logits[0].float().log_softmax(-1).clamp(min=LEAST_LOGPROB)
            top, likeliest = log_odds.topk(asked.rivals)
            rivals = tuple(zip(likeliest.tolist(), top.tolist(), strict=True))
            yield replace(token, logprob=float(log_odds[token.id]), rivals=rivals)


def turns(
    loaded: LoadedModel, asked: Completion, at_once: int, name: str, original: PreTrainedModel | None = None
) -> Generator[Turn, None, None]:
    """The last token has its `finish` set, to "stop" or "length". `name` and `original` help to explain a NaN."""
    ids, start, stops = list(asked.prompt_ids), len(asked.prompt_ids), stop_ids(loaded)
    sampler, limit = Sampler(asked.sampling, start, stops), start + asked.sampling.max_new_tokens
    after = ids if asked.runs_on or not asked.messages else ()
    pieces = Pieces(loaded.tokenizer, after, special=asked.shows_special_tokens)
    watch, stops = _StopTexts(asked.stop_texts, asked.cuts_stop_text), [] if asked.ignores_stop_token else stops

    def added(token: int) -> Token:
        ids.append(token)
        in_run = any(len(run) <= len(ids) - start and ids[-len(run) :] == run for run in asked.stop_runs)
        finish = "stop" if token in stops or in_run else "length" if len(ids) == limit else None
        if token in stops:
            piece = pieces.rest() + (loaded.tokenizer.decode([token]) if asked.shows_stop_token else "")
        else:
            piece = pieces.add(token, last=finish is not None)
        piece, found = watch.passed(piece, last=finish is not None)
        return Token(token, piece, "stop" if found else finish)

    remedy = f"Shorten the {'conversation' if asked.messages else 'prompt'}."
    borrowed = (
        nullcontext(ImageDecoder(loaded.model, asked.prompt_ids))
        if isinstance(asked.prompt_ids, ImageWindow)
        else borrowed_decoder(loaded, limit, asked.messages)
    )
    with explaining_memory_errors(remedy), borrowed as decoder:
        while True:
            # The first token reads the prompt and the second prepares kernels, so they have a turn to themselves.
            count, began = min(limit - len(ids), at_once, at_once if len(ids) > start else 2), time.perf_counter()
            try:
                new = decoder.extend(ids, count, sampler, stops)
            except BadLogits as bad:
                raise non_finite_error(name, loaded.model, bad.args[0], original) from None
            seconds, tokens = time.perf_counter() - began, [added(token) for token in new]
            if tokens[-1].finish:
                break
            yield Turn(tokens, seconds, decoder, sampler.latest)
    yield Turn(tokens, seconds, decoder, sampler.latest)  # only now, so that the decoder is back with its model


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
