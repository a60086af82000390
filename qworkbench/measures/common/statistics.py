"""Intervals and tests. Tokens in a window are not independent, so the window is the unit of every one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qworkbench.core.record import stored

Z_95 = 1.96
RESAMPLES = 200


@stored("Estimate")
@dataclass(frozen=True)
class Estimate:
    """A figure with its 95% interval, which is None from a single window."""

    value: float
    interval: tuple[float, float] | None = None

    def range(self, style: str) -> str:
        """The interval as in "0.070 to 0.094", for the format `style`; or nothing."""
        return " to ".join(formatted(end, style) for end in self.interval or ())

    def written(self, style: str) -> str:
        """As in "0.081 (0.070 to 0.094)"."""
        return formatted(self.value, style) + (f" ({self.range(style)})" if self.interval else "")


def formatted(value: float, style: str) -> str:
    """Python's `format`, but a change of over 900% is written as a factor, and no number ends in a point."""
    return f"×{1 + value:,.0f}" if style.endswith("%") and value > 9 else format(value, style).rstrip(".")


def t_95(degrees: int) -> float:
    """Student's t for a two-sided 95% interval: tabulated for few windows, then a series within 1%."""
    few = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776}
    return few.get(degrees, Z_95 + 2.372 / degrees + 2.823 / degrees**2)


def standard_error(sums: np.ndarray, tokens: np.ndarray) -> float | None:
    """Of the mean per token, from each window's sum. For equal windows it is the usual std / sqrt(n)."""
    n = len(sums)
    if n < 2:
        return None
    residuals = sums - sums.sum() / tokens.sum() * tokens
    return math.sqrt((residuals**2).sum() * n / (n - 1)) / float(tokens.sum())


def mean_per_token(sums: np.ndarray, tokens: np.ndarray) -> Estimate:
    mean, error = float(sums.sum() / tokens.sum()), standard_error(sums, tokens)
    if error is None:
        return Estimate(mean)
    reach = t_95(len(sums) - 1) * error
    return Estimate(mean, (mean - reach, mean + reach))


def positive_mean(sums: np.ndarray, tokens: np.ndarray) -> Estimate:
    """For a figure such as KL, which is skewed and never negative, the interval is symmetric in its logarithm."""
    mean = mean_per_token(sums, tokens)
    if mean.interval is None or mean.value <= 0:
        return mean
    factor = math.exp(mean.interval[1] / mean.value - 1)
    return Estimate(mean.value, (mean.value / factor, mean.value * factor))


def percentile(windows: Sequence[np.ndarray], share: float) -> Estimate:
    """Over the tokens of all windows. The interval is from drawing the windows again, with a fixed seed."""

    def over(places: Sequence[int]) -> float:
        return float(np.quantile(np.concatenate([windows[place] for place in places]), share))

    value = over(range(len(windows)))
    if len(windows) < 2:
        return Estimate(value)
    draws = np.random.default_rng(0).integers(len(windows), size=(RESAMPLES, len(windows)))
    low, high = np.quantile([over(places) for places in draws], [0.025, 0.975])
    return Estimate(value, (min(float(low), value), max(float(high), value)))


def mcnemar(lost: int, gained: int) -> float:
    """The exact two-sided p-value that answers flip each way equally often. Those that did not flip say nothing."""
    flips = lost + gained
    return min(1.0, 2 * sum(math.comb(flips, k) for k in range(min(lost, gained) + 1)) / 2**flips)
