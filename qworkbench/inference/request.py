"""One sequence that an engine writes, in token ids, and how the next token of many is drawn at once."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qworkbench.inference.generation import Sampler, Sampling

LEAST_LOGPROB = -9999.0  # JSON has no minus infinity


class Drawn(NamedTuple):
    """Log-probabilities are the model's own, before any logits processor. `rivals` are the likeliest tokens."""

    id: int
    logprob: float = math.nan
    rivals: tuple[tuple[int, float], ...] = ()


class Request:
    """`ids` grows by a token at a step, until `finish` is "stop" or "length", or there is an `error`.

    messages: the conversation that the prompt was made of. A later request that goes on from it takes over its cache.
    rivals: how many to report beside each token. With None, no log-probability is worked out.
    """

    def __init__(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        stops: Sequence[int] = (),
        messages: Sequence[Any] = (),
        rivals: int | None = None,
    ) -> None:
        self.prompt, self.stops, self.messages, self.rivals = prompt, stops, messages, rivals
        self.ids, self.limit = list(prompt), len(prompt) + sampling.max_new_tokens
        self.sampler = Sampler(sampling, len(prompt), stops)
        self.finish: str | None = None
        self.error: Exception | None = None
        self.path = self.path_note = ""  # of the decoder that wrote its last token

    @property
    def written(self) -> list[int]:
        return self.ids[len(self.prompt) :]

    def append(self, drawn: Drawn) -> None:
        self.ids.append(drawn.id)
        self.finish = "stop" if drawn.id in self.stops else "length" if len(self.ids) == self.limit else None


def draw(requests: Sequence[Request], each: Sequence[Tensor]) -> list[Drawn | None]:
    """A token for each request from its logits, or None if they are not finite. It waits for the device once."""
    rows = [row.float() for row in each]
    sampled = [request.sampler(request.ids, row) for request, row in zip(requests, rows, strict=True)]
    if rows[0].is_cpu and all(request.rivals is None for request in requests):
        # The same as below. With NumPy's argmax and no table, it spares a small model a twentieth of a step.
        pairs = zip(rows, sampled, strict=True)
        return [Drawn(int(own.numpy().argmax())) if math.isfinite(row.numpy().max()) else None for row, own in pairs]
    logits = torch.cat(rows)
    scores = logits if all(own is row for own, row in zip(sampled, rows, strict=True)) else torch.cat(sampled)
    tokens = scores.argmax(-1, keepdim=True)
    columns, most = [tokens, logits.amax(-1, keepdim=True)], max(request.rivals or 0 for request in requests)
    if any(request.rivals is not None for request in requests):
        log_odds = logits.log_softmax(-1).clamp_(min=LEAST_LOGPROB)
        columns += [log_odds.gather(1, tokens), *(log_odds.topk(most) if most else ())]
    table = torch.cat([column.float() for column in columns], 1).tolist()  # float32 holds any token's id exactly

    def drawn(rivals: int | None, token: float, largest: float, *odds: float) -> Drawn | None:
        if not math.isfinite(largest):
            return None
        if rivals is None:
            return Drawn(int(token))
        return Drawn(int(token), odds[0], tuple(zip(map(int, odds[1 + most :]), odds[1 : 1 + rivals], strict=False)))

    return [drawn(request.rivals, *row) for request, row in zip(requests, table, strict=True)]
