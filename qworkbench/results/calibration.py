"""The tokens that a method learns from, and what they do inside the model."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from qworkbench.results.base import Plotted, Shown, Table

OUTLIER_RATIO = 6.0


@dataclass(frozen=True, repr=False)
class Calibration(Shown):
    """Windows of token ids, not always of one length. `hash` is a SHA-256 of them."""

    text: str
    windows: tuple[tuple[int, ...], ...]
    hash: str
    notices: tuple[str, ...] = ()

    @property
    def tokens(self) -> int:
        return sum(map(len, self.windows))

    def table(self) -> Table:
        rows = [
            ("text", self.text),
            ("tokens", f"{self.tokens:,} in {len(self.windows)} samples"),
            ("hash", self.hash[:12]),
        ]
        return Table((), rows, self.notices)


@dataclass(frozen=True, eq=False)
class ChannelSizes:
    """The size of each input channel of a layer: its root mean square, and its largest magnitude.

    `changes[k]` is how far sample k + 2 moved `rms`, relative to its length. It falls as they settle.
    """

    rms: np.ndarray
    peak: np.ndarray
    changes: tuple[float, ...]

    @property
    def outliers(self) -> np.ndarray:
        """The channels that are more than OUTLIER_RATIO times the size of the median one."""
        return np.flatnonzero(self.rms > OUTLIER_RATIO * np.median(self.rms))


@dataclass(frozen=True, repr=False, eq=False)
class Activations(Plotted):
    """Layer inputs over the first `samples` of `total_samples` calibration windows.

    `blocks[b]` maps each projection of block b ("mlp.down_proj") to its layer's full name.
    Layers that read one input share one `ChannelSizes`.
    """

    text: str
    samples: int
    total_samples: int
    tokens: int
    blocks: tuple[Mapping[str, str], ...]
    layers: Mapping[str, ChannelSizes]

    def table(self) -> Table:
        worst = sorted(self.layers.items(), key=lambda item: -item[1].peak.max())[:5]
        rows = [
            (name, f"{np.median(sizes.rms):.3g}", f"{sizes.peak.max():.4g}", str(len(sizes.outliers)))
            for name, sizes in worst
        ]
        note = f"The layers with the largest inputs, over {self.tokens:,} tokens of {self.text}."
        return Table(("layer", "median channel", "largest value", "outlier channels"), rows, [note])
