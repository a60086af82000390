"""A passage that two models have read, token by token, and a column of the scorecard: the passages of one kind."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from qworkbench.core.record import stored
from qworkbench.data.evaluation import Window
from qworkbench.measures.common.predictions import log_probabilities
from qworkbench.measures.common.statistics import Estimate, mean_per_token, percentile, positive_mean
from qworkbench.models.finite import non_finite_error
from qworkbench.models.structure.catcher import BlockInputCatcher

# A token that a variant rules out would make the KL infinite. It counts as this unlikely, in nats.
LEAST_LOG_PROBABILITY = -100.0


@stored("Passage")
@dataclass(frozen=True, eq=False, repr=False)
class Passage:
    """The evidence behind a figure. `study.tokens(passage, variant)` opens it in the token view.

    ids: its tokens. Those before `first` are context, and the arrays have an entry for each of the others.
    text: what the scored tokens say.
    loss, original_loss: minus the log of the probability that each model gave the token.
    agrees: whether the two models' likeliest token was the same.
    """

    label: str
    text: str
    ids: np.ndarray
    first: int
    kl: np.ndarray
    loss: np.ndarray
    original_loss: np.ndarray
    agrees: np.ndarray

    @property
    def mean_kl(self) -> float:
        """Over the scored tokens."""
        return float(self.kl.mean())

    def part(self, label: str, text: str, start: int, end: int) -> "Passage":
        """The tokens from `start` to `end`, with all that is before them as their context."""
        span = slice(start - self.first, end - self.first)
        arrays = {name: getattr(self, name)[span] for name in ("kl", "loss", "original_loss", "agrees")}
        return replace(self, label=label, text=text, ids=self.ids[:end], first=start, **arrays)

    def __repr__(self) -> str:
        return f"<Passage {self.label!r}: {len(self.kl)} tokens, KL {self.mean_kl:.3f}>"


@stored("Column")
@dataclass(frozen=True, eq=False)
class Column:
    """A variant's figures on some passages. Each is an `Estimate`, whose interval is from the spread between them."""

    passages: tuple[Passage, ...]

    @cached_property
    def kl(self) -> Estimate:
        """KL(original ‖ variant) in nats, averaged over tokens."""
        return positive_mean(*self.sums([each.kl for each in self.passages]))

    @cached_property
    def kl_p99(self) -> Estimate:
        """One token in a hundred has a higher KL than this."""
        return percentile([each.kl for each in self.passages], 0.99)

    @cached_property
    def top1_agreement(self) -> Estimate:
        """How often the variant's likeliest token is the original's."""
        share = mean_per_token(*self.sums([each.agrees for each in self.passages]))
        return replace(share, interval=share.interval and (max(share.interval[0], 0), min(share.interval[1], 1)))

    @cached_property
    def perplexity_change(self) -> Estimate:
        """As a fraction of the original's perplexity: 0.05 is 5% higher."""
        gap = mean_per_token(*self.sums([each.loss - each.original_loss for each in self.passages]))
        return Estimate(
            math.expm1(gap.value), gap.interval and (math.expm1(gap.interval[0]), math.expm1(gap.interval[1]))
        )

    @property
    def tokens(self) -> int:
        """How many were scored."""
        return sum(len(each.kl) for each in self.passages)

    @property
    def worst(self) -> tuple[Passage, ...]:
        """The passages, the most damaged first."""
        return tuple(sorted(self.passages, key=lambda each: -each.mean_kl))

    @staticmethod
    def sums(figures: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Each passage's sum of a figure, and its number of tokens."""
        return np.array([each.sum(dtype=np.float64) for each in figures]), np.array([*map(len, figures)])


@torch.no_grad()
def compare_predictions(
    label: str, text: str, window: Window, readers: Sequence[tuple[BlockInputCatcher, Tensor]]
) -> Passage:
    """`readers` are the original and the variant, each with its final stream for the window."""
    (original, _), (variant, _) = readers
    first, ids = window.first_scored, torch.tensor(window.ids)
    # The stream at one position predicts the token at the next.
    predictions = (log_probabilities(model, stream[first - 1 : -1].to(model.model.device)) for model, stream in readers)
    parts, start = [], first
    for log_p, log_q in zip(*predictions, strict=True):
        targets, log_q = ids[start : start + len(log_p), None].to(log_p.device), log_q.to(log_p.device)
        start += len(log_p)
        log_p, log_q = (each.clamp_(min=LEAST_LOG_PROBABILITY) for each in (log_p, log_q))
        losses = [-each.gather(1, targets)[:, 0] for each in (log_q, log_p)]
        agrees = log_p.argmax(-1) == log_q.argmax(-1)
        kl = log_q.neg_().add_(log_p).mul_(log_p.exp_()).sum(-1).clamp(min=0)
        parts.append(torch.stack([kl, *losses, agrees.float()]).cpu())
    kl, loss, original_loss, agrees = torch.cat(parts, 1).numpy()
    if not np.isfinite(kl).all():
        raise non_finite_error("it", variant.model, ids[None, :1024], original.model)
    return Passage(label, text, ids.int().numpy(), first, kl, loss, original_loss, agrees.astype(bool))
