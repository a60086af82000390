"""Go on from some token ids, one token at a time, with each token's odds. This is what a server sends."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from qworkbench.data.conversations import Message
from qworkbench.data.pieces import Pieces
from qworkbench.hardware.devices import explaining_memory_errors
from qworkbench.inference.decoder_choice import borrowed_decoder
from qworkbench.inference.generation import BadLogits, Sampler, Sampling, stop_ids
from qworkbench.models.finite import non_finite_error
from qworkbench.models.loaded import LoadedModel

LEAST_LOGPROB = -9999.0  # JSON has no minus infinity


@dataclass(frozen=True)
class Completion:
    """What to write.

    messages: the conversation that a chat template made `prompt_ids` of. Without it, the text runs on from the prompt.
    stop_texts, stop_runs: strings, and runs of token ids, that end it. They stay in the text unless `cuts_stop_text`.
    rivals: how many of the likeliest tokens to report beside each one.
    """

    prompt_ids: Sequence[int]
    sampling: Sampling
    messages: Sequence[Message] = ()
    stop_texts: Sequence[str] = ()
    stop_runs: Sequence[list[int]] = ()
    cuts_stop_text: bool = False
    ignores_stop_token: bool = False
    shows_stop_token: bool = False
    shows_special_tokens: bool = False
    rivals: int = 0


@dataclass(frozen=True)
class Token:
    """`text` is what it adds to the reply. Log-probabilities are the model's own, before any steering."""

    id: int
    text: str
    logprob: float
    rivals: tuple[tuple[int, float], ...]
    finish: str | None


def complete(loaded: LoadedModel, asked: Completion) -> Generator[Token, None, None]:
    """The last token has its `finish` set, to "stop" or "length"."""
    ids, start, ends = list(asked.prompt_ids), len(asked.prompt_ids), stop_ids(loaded)
    sampler, limit = _Noting(asked.sampling, start, ends), start + asked.sampling.max_new_tokens
    pieces = Pieces(loaded.tokenizer, () if asked.messages else ids, special=asked.shows_special_tokens)
    watch, finish = _StopTexts(asked.stop_texts, asked.cuts_stop_text), None

    with explaining_memory_errors("Shorten the prompt."), borrowed_decoder(loaded, limit, asked.messages) as decoder:
        while finish is None:
            try:
                (token,) = decoder.extend(ids, 1, sampler, ())
            except BadLogits as bad:
                raise non_finite_error(loaded.name, loaded.model, bad.args[0]) from None
            ids.append(token)
            ended = token in ends and not asked.ignores_stop_token
            if ended or any(len(run) <= len(ids) - start and ids[-len(run) :] == run for run in asked.stop_runs):
                finish = "stop"
            elif len(ids) == limit:
                finish = "length"
            if ended:
                piece = pieces.rest() + (loaded.tokenizer.decode([token]) if asked.shows_stop_token else "")
            else:
                piece = pieces.add(token, last=finish is not None)
            piece, found = watch.passed(piece, last=finish is not None)
            finish = "stop" if found else finish
            top, likeliest = sampler.log_odds.topk(asked.rivals)
            rivals = tuple(zip(likeliest.tolist(), top.tolist(), strict=True))
            yield Token(token, piece, float(sampler.log_odds[token]), rivals, finish)


class _Noting(Sampler):
    """Keeps the latest prediction."""

    log_odds: Tensor

    def __call__(self, ids: Any, logits: Tensor) -> Tensor:
        self.log_odds = logits[0].float().log_softmax(-1).clamp(min=LEAST_LOGPROB)
        return super().__call__(ids, logits)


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
