"""Changes to the logits that depend on what has been written so far: penalties, biases, and when to stop."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from qworkbench.inference.decoder import sent

# Far beyond any useful setting, and small enough that no sum or product of them overflows.
STRONGEST = 100


@dataclass(frozen=True)
class LogitsProcessors:
    """The defaults change nothing.

    repetition_penalty: shrinks the logit of a token that has appeared, by this factor.
    presence_penalty, frequency_penalty: are taken from that logit, once and for each appearance.
    counts_prompt: whether the prompt's tokens count as having appeared.
    stop_after: no stop token comes until this many others have.
    stop_growth: (start, factor). Each token after the start multiplies the stop tokens' logits by the factor.
    bias: is added to these tokens' logits.
    allowed: if there are any, no other token is written.
    """

    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    counts_prompt: bool = False
    stop_after: int = 0
    stop_growth: tuple[int, float] = (0, 1.0)
    bias: Mapping[int, float] = field(default_factory=dict, hash=False)
    allowed: tuple[int, ...] = ()

    def apply(self, logits: Tensor, ids: Sequence[int], start: int, stops: Sequence[int]) -> Tensor:
        """Logits (1, vocabulary) for the token after `ids`, of which the first `start` are the prompt.

        The ones that are given stay as they are, and nothing here waits for the device.
        """
        written, device = len(ids) - start, logits.device

        def places(tokens: Iterable[int]) -> Tensor:
            return sent([token for token in tokens if token < logits.shape[1]], torch.long, device)

        def numbers(values: Iterable[float]) -> Tensor:
            return sent([list(values)], logits.dtype, device)

        if (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0):
            counts = Counter(token for token in ids[0 if self.counts_prompt else start :] if token < logits.shape[1])
            old = logits.index_select(1, seen := places(counts))
            shrunk = torch.where(old > 0, old / self.repetition_penalty, old * self.repetition_penalty)
            new = shrunk - self.presence_penalty - self.frequency_penalty * numbers(counts.values())
            logits = logits.index_copy(1, seen, new)
        if self.bias:
            logits = logits.index_add(1, places(self.bias), numbers(self.bias.values()))

        late, factor = max(0, written - self.stop_growth[0]), self.stop_growth[1]
        if late and factor > 1:
            growth, ends = math.exp(min(late * math.log(factor), 50)), places(stops)
            logits = logits.index_add(1, ends, logits.index_select(1, ends).abs().nan_to_num(posinf=0) * (growth - 1))
        if written < self.stop_after:
            # Not minus infinity, so that they can still be chosen if nothing else is allowed.
            logits = logits.index_fill(1, places(stops), -1e30)
        if self.allowed:
            kept = places(self.allowed)
            logits = torch.full_like(logits, -math.inf).index_copy(1, kept, logits.index_select(1, kept))
        return logits
