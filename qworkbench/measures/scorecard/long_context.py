"""What a variant loses far into a long text: KL against position, and the recall of planted facts."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from transformers import PreTrainedTokenizerBase

from qworkbench.core.record import stored
from qworkbench.data.scoring.long_text import LongText
from qworkbench.measures.common.statistics import Estimate
from qworkbench.measures.scorecard.passages import Column, Passage

PART = 128  # tokens in each of the parts whose spread gives the intervals
# The original recalls a fact if it gives all the digits this probability. A variant has to keep a share of that.
RECALLED, KEPT_SHARE = 0.1, 0.1


@stored("Recall")
@dataclass(frozen=True, eq=False)
class Recall:
    """A fact that was planted at `depth`, from 0 to 1. `passage` is the answer at the end of the text."""

    depth: float
    passage: Passage

    @property
    def original(self) -> float:
        """The probability that the original gives the right answer."""
        return math.exp(-self.passage.original_loss.sum())

    @property
    def variant(self) -> float:
        """The probability that the variant does."""
        return math.exp(-self.passage.loss.sum())

    @property
    def known(self) -> bool:
        """Whether the original recalls it. If not, it says nothing of the variant."""
        return self.original >= RECALLED

    @property
    def lost(self) -> bool:
        """Whether the original recalls it, and the variant does not."""
        return self.known and self.variant < KEPT_SHARE * self.original


@stored("LongContext")
@dataclass(frozen=True, eq=False)
class LongContext:
    """One long text that both models read. `texts` has what each part of 128 tokens says."""

    whole: Passage
    texts: tuple[str, ...]
    answers: tuple[tuple[float, int, int, str], ...]

    @classmethod
    def of(cls, whole: Passage, text: LongText, tokenizer: PreTrainedTokenizerBase) -> "LongContext":
        """From the scored text, and the places of its answers."""
        texts = [tokenizer.decode(text.ids[start : start + PART]) for start in range(0, len(text.ids), PART)]
        answers = [(a.depth, a.start, a.end, tokenizer.decode(text.ids[a.start : a.end])) for a in text.answers]
        return cls(whole, tuple(texts), tuple(answers))

    @property
    def tokens(self) -> int:
        """The length of the text."""
        return len(self.whole.ids)

    @property
    def recalls(self) -> tuple[Recall, ...]:
        """One for each fact, from the earliest to the latest."""
        return tuple(
            Recall(depth, self.whole.part(f"The fact at {depth:.0%} of the text", text, start, end))
            for depth, start, end, text in self.answers
        )

    @property
    def by_position(self) -> dict[tuple[int, int], Estimate]:
        """KL for spans of positions, each twice as long as the last."""
        doublings = max(1, round(math.log2(self.tokens / (4 * PART))))
        edges = [0, *(self.tokens // PART // 2**power * PART for power in range(doublings, 0, -1)), self.tokens]
        return {span: self.between(*span).kl for span in pairwise(edges)}

    def between(self, start: int, end: int) -> Column:
        """The parts of the text that begin at these positions."""
        parts = (
            self.whole.part(f"Tokens {at:,} on", self.texts[at // PART], max(at, self.whole.first), at + PART)
            for at in np.arange(0, self.tokens, PART).tolist()
            if start <= at < end
        )
        return Column(tuple(parts))
