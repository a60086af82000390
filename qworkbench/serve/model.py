"""The model that is served, its limits, and the parts of a request that both dialects share."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from qworkbench.core.errors import SettingError, whole_number
from qworkbench.inference.completion import Completion, Token
from qworkbench.inference.generation import Sampling
from qworkbench.inference.logits_processors import LogitsProcessors
from qworkbench.models.loaded import LoadedModel
from qworkbench.serve.schemas import Sampled, Schema

MOST_STOPS = 10
LONGEST_STOP = 256
USUAL_NEW_TOKENS = 16


@dataclass(frozen=True)
class Limits:
    """requests: running and waiting together. tokens: of a prompt and its reply together."""

    requests: int
    tokens: int
    body_bytes: int = 2**20
    body_seconds: float = 30


@dataclass(frozen=True)
class Served:
    loaded: LoadedModel
    name: str
    limits: Limits

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.loaded.tokenizer.get_vocab()))

    def check_length(self, text: str) -> None:
        """Tokenizing a megabyte takes a second, so what cannot fit even in the longest tokens is spared it."""
        if len(text) > self.limits.tokens and len(text) > self.limits.tokens * self._longest_token:
            raise SettingError(
                f"The prompt has {len(text):,} characters, and the limit is {self.limits.tokens:,} tokens.",
                "Shorten it.",
            )

    def token_ids(self, key: str, given: Sequence[Any]) -> list[int]:
        return [whole_number(f"A token id in {key}", token, 0, self.loaded.vocabulary - 1) for token in given]

    def prompt_ids(self, key: str, given: Any, special: bool = True) -> list[int]:
        if not isinstance(given, str | list):
            cause = f"The request has no {key}." if given is None else f"{key} cannot be {given!r}."
            raise SettingError(cause, f'Give the prompt as "{key}": "...".')
        if not given:
            raise SettingError(f"{key} is empty.", "Give something for the model to go on from.")
        if isinstance(given, list):
            return self.token_ids(key, given)
        self.check_length(given)
        return self.loaded.tokenizer(given, add_special_tokens=special, verbose=False).input_ids

    def new_tokens(self, key: str, asked: int | None, prompt: Sequence[int], usual: int = USUAL_NEW_TOKENS) -> int:
        """A length that was asked for has to fit. The usual one is cut to the room that is left."""
        most, room = self.limits.tokens, self.limits.tokens - len(prompt)
        if not prompt or room < (0 if asked == 0 else 1):
            raise SettingError(
                f"The prompt has {len(prompt):,} tokens, and the limit is {most:,} with its reply.",
                "Shorten it." if prompt else "Give some text.",
            )
        if asked is not None and asked > room:
            raise SettingError(
                f"The prompt's {len(prompt):,} tokens and {asked:,} new ones are over the limit of {most:,}.",
                f"Shorten the prompt, or set {key} to {room} or less.",
            )
        return min(usual, room) if asked is None else asked

    def stops(self, key: str, given: Any) -> dict[str, Any]:
        """The settings of a `Completion`, from one string, or a list of strings and runs of token ids."""
        stops = [given] if isinstance(given, str) else given
        if (
            not isinstance(stops, list | tuple)
            or len(stops) > MOST_STOPS
            or not all(isinstance(stop, str | list) and len(stop) <= LONGEST_STOP for stop in stops)
        ):
            raise SettingError(
                f"{key} cannot be {given!r}.",
                f"Give up to {MOST_STOPS} strings or lists of token ids, none longer than {LONGEST_STOP}.",
            )
        return {
            "stop_texts": [stop for stop in stops if stop and isinstance(stop, str)],
            "stop_runs": [self.token_ids(key, stop) for stop in stops if stop and isinstance(stop, list)],
        }


class Exchange:
    """One request, read and checked, and the shape of its reply. `completions` has one item for each answer."""

    schema: type[Schema]
    completions: list[Completion]
    streams: bool
    ignored: Sequence[str] = ()  # the known fields that changed nothing
    notices: Sequence[str] = ()

    def whole(self, answers: Sequence[Sequence[Token]]) -> dict[str, Any]:
        raise NotImplementedError

    def events(self, answers: Sequence[Sequence[Token]], index: int) -> str:
        """What to stream, now that this one of the answers has grown by a token."""
        raise NotImplementedError

    @staticmethod
    def error(status: int, message: str) -> tuple[int, dict[str, Any]]:
        """The status and the body with which this dialect says so."""
        raise NotImplementedError

    def last_event(self, status: int, message: str) -> str:
        """What ends a stream that has failed."""
        raise NotImplementedError


def finished(answers: Sequence[Sequence[Token]]) -> bool:
    return all(tokens and tokens[-1].finish for tokens in answers)


def sampling_of(given: Sampled, length: int, temperature: float, processors: LogitsProcessors) -> Sampling:
    seed = secrets.randbits(62) if given.seed == -1 else given.seed % 2**62
    return Sampling(length, temperature, given.top_p, seed, given.top_k if given.top_k > 0 else None, processors)


def repeated(completion: Completion, count: int) -> list[Completion]:
    """Each answer gets a seed of its own."""
    sampling = completion.sampling
    return [replace(completion, sampling=replace(sampling, seed=sampling.seed + n)) for n in range(count)]
