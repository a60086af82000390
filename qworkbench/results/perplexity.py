"""Perplexity, and distance from the original, each with its protocol and error bar."""

import math
from dataclasses import dataclass

import numpy as np

from qworkbench.core.csv_files import Records
from qworkbench.core.display import ORIGINAL, ByVariant, Plotted, Table
from qworkbench.core.errors import SettingError
from qworkbench.core.record import stored

Z_95 = 1.96
# The first starts each window with BOS if the model's own prompts have it. The second never adds it.
PROTOCOLS = ("model", "papers")


@stored("Protocol")
@dataclass(frozen=True)
class Protocol:
    """How a text was cut and scored. Numbers are comparable only under equal protocols.

    bos: whether each window starts with BOS. Without it, this is the papers' protocol.
    """

    text: str
    text_hash: str
    seq_len: int
    stride: int | None
    windows: int
    total_windows: int
    bos: bool = False

    @property
    def partial(self) -> bool:
        return self.windows < self.total_windows

    def __str__(self) -> str:
        share = f"partial run, {self.windows} of {self.total_windows}" if self.partial else f"all {self.windows}"
        cut = "disjoint" if self.stride is None else f"stride {self.stride}"
        return (
            f"{self.text} (hash {self.text_hash[:8]}): {share} windows of {self.seq_len} tokens, {cut}; "
            f"per token, {'BOS first in each window' if self.bos else 'no BOS added'}"
        )


@dataclass(frozen=True)
class Difference:
    """One perplexity minus another, with a 95% interval (None from a single window)."""

    value: float
    interval: tuple[float, float] | None


@stored("Score")
@dataclass(frozen=True, eq=False)
class Score:
    """One model's score. The arrays hold, for each window, the tokens scored and sums over them.

    Tokens in a window are not independent, so every error bar comes from the spread between windows.
    """

    protocol: Protocol
    window_tokens: np.ndarray
    window_loss: np.ndarray
    window_kl: np.ndarray
    window_agreements: np.ndarray

    @property
    def tokens(self) -> int:
        return int(self.window_tokens.sum())

    @property
    def perplexity(self) -> float:
        return float(np.exp(self._mean(self.window_loss)))

    @property
    def perplexity_stderr(self) -> float | None:
        error = self._stderr(self.window_loss)
        return None if error is None else self.perplexity * error

    @property
    def kl(self) -> float:
        """KL(original ‖ this model) in nats, averaged over tokens."""
        return self._mean(self.window_kl)

    @property
    def kl_stderr(self) -> float | None:
        return self._stderr(self.window_kl)

    @property
    def top1_agreement(self) -> float:
        """How often this model's most likely token is the original's."""
        return self._mean(self.window_agreements)

    @property
    def top1_stderr(self) -> float | None:
        return self._stderr(self.window_agreements)

    @property
    def running_perplexity(self) -> np.ndarray:
        return np.exp(self.window_loss.cumsum() / self.window_tokens.cumsum())

    def minus(self, other: "Score") -> Difference:
        """Paired window by window, so that how hard each window is cancels out of the interval."""
        if self.protocol != other.protocol:
            raise SettingError(
                f"These scores cannot be compared. One is from {self.protocol}; the other from {other.protocol}.",
                "Measure both models in one call.",
            )
        gaps = self.window_loss - other.window_loss
        gap, error = self._mean(gaps), self._stderr(gaps)
        if error is None:
            return Difference(self.perplexity - other.perplexity, None)
        reach = _t_95(len(gaps) - 1) * error
        low, high = other.perplexity * np.expm1([gap - reach, gap + reach])
        return Difference(self.perplexity - other.perplexity, (float(low), float(high)))

    def _mean(self, sums: np.ndarray) -> float:
        return float(sums.sum() / self.tokens)

    def _stderr(self, sums: np.ndarray) -> float | None:
        """The standard error of a ratio of sums; for equal windows, the usual std / sqrt(n)."""
        n = len(sums)
        if n < 2:
            return None
        residuals = sums - self._mean(sums) * self.window_tokens
        return math.sqrt((residuals**2).sum() * n / (n - 1)) / self.tokens


def _t_95(degrees: int) -> float:
    """Student's t for a two-sided 95% interval: tabulated for few windows, then a series within 1%."""
    few = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776}
    return few.get(degrees, Z_95 + 2.372 / degrees + 2.823 / degrees**2)


def _with_error(value: float, error: float | None, style: str) -> str:
    return f"{value:{style}}" if error is None else f"{value:{style}} ± {error:{style}}"


@stored("Scores")
@dataclass(frozen=True, repr=False, eq=False)
class Scores(Plotted, ByVariant[Score]):
    """A `Score` for "original" and for each variant."""

    protocol: Protocol
    notices: tuple[str, ...] = ()

    def difference(self, name: str) -> Difference:
        """How much higher a variant's perplexity is than the original's."""
        return self[name].minus(self[ORIGINAL])

    def table(self) -> Table:
        header = ["model", "perplexity", "difference (95% interval)", "KL", "top-1 agreement"]
        rows = [
            [name, _with_error(score.perplexity, score.perplexity_stderr, ".3f"), *self._comparison(name)]
            for name, score in self.items()
        ]
        columns = len(header) if len(self) > 1 else 2
        tokens = next(iter(self.values())).tokens
        note = f"{self.protocol}. {tokens:,} tokens scored; ± is one standard error."
        return Table(header[:columns], [row[:columns] for row in rows], [note, *self.notices])

    def records(self) -> Records:
        figures = ("perplexity", "perplexity_stderr", "kl", "kl_stderr", "top1_agreement", "top1_stderr", "tokens")
        rows = [(name, *(getattr(score, f) for f in figures), str(self.protocol)) for name, score in self.items()]
        return [("model", *figures, "protocol"), *rows]

    def _comparison(self, name: str) -> list[str]:
        if name == ORIGINAL or ORIGINAL not in self:
            return ["", "", ""]
        score, difference = self[name], self.difference(name)
        interval = " ({:+.3f} to {:+.3f})".format(*difference.interval) if difference.interval else ""
        return [
            f"{difference.value:+.3f}{interval}",
            _with_error(score.kl, score.kl_stderr, ".4f"),
            _with_error(score.top1_agreement, score.top1_stderr, ".1%"),
        ]
