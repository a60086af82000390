"""Changes to the logits that depend on what has been written so far: penalties, biases, and when to stop."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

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
        """New logits (1, vocabulary) for the token after `ids`, of which the first `start` are the prompt."""
        logits, written = logits[0].clone(), len(ids) - start
        counted = ids if self.counts_prompt else ids[start:]
        seen, counts = torch.tensor(counted, dtype=torch.long).unique(return_counts=True)
        seen, counts = seen.to(logits.device), counts.to(logits.device)
        old = logits[seen]
        shrunk = torch.where(old > 0, old / self.repetition_penalty, old * self.repetition_penalty)
        logits[seen] = shrunk - self.presence_penalty - self.frequency_penalty * counts.float()
        if self.bias:
            logits[list(self.bias)] += logits.new_tensor(list(self.bias.values()))

        stops = [token for token in stops if token < len(logits)]
        late, factor = max(0, written - self.stop_growth[0]), self.stop_growth[1]
        if late and factor > 1:
            growth = math.exp(min(late * math.log(factor), 50))
            logits[stops] += logits[stops].abs().nan_to_num(posinf=0) * (growth - 1)
        if written < self.stop_after:
            logits[stops] = -1e30  # not minus infinity, so that they can still be chosen if nothing else is allowed
        if self.allowed:
            kept = logits[list(self.allowed)]
            logits.fill_(-math.inf)[list(self.allowed)] = kept
        return logits[None]
