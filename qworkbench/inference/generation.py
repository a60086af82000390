"""One model's reply, a few tokens at a time."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from qworkbench.core.errors import SettingError, real_number, whole_number
from qworkbench.data.chats import has_template
from qworkbench.data.conversations import Chat, Reply
from qworkbench.data.pieces import Pieces
from qworkbench.inference.decoder_choice import borrowed_decoder
from qworkbench.inference.logits_processors import LogitsProcessors
from qworkbench.inference.prompts import prompt_ids
from qworkbench.models.loaded import LoadedModel

# A decoder writes only this many at a time, so that several models can take turns on one thread.
TOKENS_PER_TURN = 4


@dataclass(frozen=True)
class Sampling:
    """A temperature of 0 always takes the most likely token."""

    max_new_tokens: int = 128
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    top_k: int | None = None
    processors: LogitsProcessors | None = None

    def __post_init__(self) -> None:
        whole_number("max_new_tokens", self.max_new_tokens, 1)
        real_number("temperature", self.temperature, 0)
        real_number("top_p", self.top_p, 0, 1)
        whole_number("seed", self.seed, 0, 2**63 - 1)
        if self.top_k is not None:
            whole_number("top_k", self.top_k, 1)


class BadLogits(Exception):
    """Carries the ids for which a model's logits were not finite."""


class Sampler(LogitsProcessor):
    """Sampling by the Gumbel-max trick: add noise to the logits, and let the decoder take the largest.

    With one seed, every model gets the same noise at each position. So replies part only where the
    models' predictions do, and never because one of them drew a different random number.
    """

    def __init__(self, sampling: Sampling, start: int = 0, stops: Sequence[int] = ()) -> None:
        """Steering needs the prompt's length, `start`, and the tokens that end a reply."""
        self.sampling = sampling
        self.start, self.stops = start, stops
        self.generator = torch.Generator().manual_seed(int(sampling.seed))

    def __call__(self, ids: Any, logits: Tensor) -> Tensor:
        logits = logits.float()
        if not math.isfinite(logits.max()):
            raise BadLogits(torch.atleast_2d(torch.as_tensor(ids)))
        if processors := self.sampling.processors:
            logits = processors.steer(logits, ids if isinstance(ids, list) else ids[0].tolist(), self.start, self.stops)
        if self.sampling.temperature == 0:
            return logits
        logits = (logits - logits.max()) / max(self.sampling.temperature, 1e-6)
        if self.sampling.top_k:
            logits = TopKLogitsWarper(self.sampling.top_k)(ids, logits)
        if self.sampling.top_p < 1:
            logits = TopPLogitsWarper(self.sampling.top_p)(ids, logits)
        waits = torch.empty(logits.shape, dtype=torch.float32).exponential_(generator=self.generator)
        return logits - waits.clamp(min=1e-30).log().to(logits.device)


def begin_reply(loaded: LoadedModel, chat: Chat) -> Reply:
    ids = prompt_ids(loaded.tokenizer, chat)
    if loaded.context and len(ids) >= loaded.context:
        raise SettingError(
            f"The conversation is {len(ids)} tokens long, and {loaded.name} reads at most {loaded.context}.",
            "Shorten it, or start a new one.",
        )
    mode = "chat" if has_template(loaded.tokenizer) else "completion"
    return Reply(tuple(chat), mode, tuple(ids), template_kwargs=chat.template_kwargs)


def stream_reply(loaded: LoadedModel, reply: Reply, sampling: Sampling) -> Iterator[Reply]:
    """Yield the reply as it grows. The last one has its `finish` set."""
    start = len(reply.prompt_ids)
    limit = sampling.max_new_tokens
    if loaded.context:
        limit = min(limit, loaded.context - start)
    stops = stop_ids(loaded)
    sampler = Sampler(sampling, start, stops)
    calls = bool(reply.template_kwargs.get("tools"))  # many models mark a call with special tokens
    text = Pieces(loaded.tokenizer, reply.prompt_ids if reply.mode == "completion" else (), special=calls)
    tokens: list[int] = []
    timed_tokens, seconds = 0, 0.0

    with borrowed_decoder(loaded, start + limit, reply.messages) as decoder:
        while reply.finish is None:
            # The first token reads the prompt and the second prepares kernels, so those two are not timed.
            count = min(limit - len(tokens), TOKENS_PER_TURN if tokens else 2)
            began = time.perf_counter()
            new = decoder.extend([*reply.prompt_ids, *tokens], count, sampler, stops)
            if tokens:
                timed_tokens, seconds = timed_tokens + len(new), seconds + time.perf_counter() - began
            tokens += new
            finish = "stop" if tokens[-1] in stops else "length" if len(tokens) >= limit else None
            pieces = [text.add(token) for token in new[:-1]]
            pieces.append(text.rest() if finish == "stop" else text.add(new[-1], last=finish is not None))
            reply = replace(
                reply,
                token_ids=tuple(tokens),
                pieces=(*reply.pieces, *pieces),
                finish=finish,
                tokens_per_second=timed_tokens / seconds if timed_tokens else None,
                path=decoder.path,
                path_note=decoder.note,
            )
            if finish is None:
                yield reply
    yield reply


def stop_ids(loaded: LoadedModel) -> list[int]:
    configured = loaded.model.generation_config.eos_token_id
    ids = [*(configured if isinstance(configured, list | tuple) else [configured]), loaded.tokenizer.eos_token_id]
    return list(dict.fromkeys(int(token) for token in ids if token is not None))
