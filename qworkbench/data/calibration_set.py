"""The tokens that a method learns from, and what they do inside the model."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass

import numpy as np

from qworkbench.core.csv_files import Records
from qworkbench.core.display import Plotted, Shown, Table
from qworkbench.core.record import stored
from qworkbench.grids.common.scheme import Scheme

OUTLIER_RATIO = 6.0


@stored("Calibration")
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


@stored("ChannelSizes")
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


@stored("Activations")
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


@stored("CurvePoint")
@dataclass(frozen=True)
class CurvePoint:
    """A layer's relative output error after solving on so much: on held-out text, and on the calibration itself."""

    samples: int
    tokens: int
    held_out: float
    seen: float


@stored("CalibrationCurve")
@dataclass(frozen=True, repr=False, eq=False)
class CalibrationCurve(Plotted):
    """GPTQ on one layer. `curves` are by calibration text, and `rtn` is the held-out error with no calibration."""

    layer: str
    scheme: Scheme
    curves: Mapping[str, tuple[CurvePoint, ...]]
    rtn: float
    held_out_text: str
    notices: tuple[str, ...] = ()

    def table(self) -> Table:
        rows = []
        for text, (*earlier, last) in self.curves.items():
            gain = f"{1 - last.held_out / earlier[-1].held_out:.1%}" if earlier and earlier[-1].held_out else ""
            rows.append((text, f"{last.tokens:,}", f"{last.held_out:.2%}", f"{last.seen:.2%}", gain))
        note = (
            f"{self.layer} at {self.scheme.describe()}, on {self.held_out_text}. Plain rounding gives {self.rtn:.2%}."
        )
        header = ("calibration", "tokens", "held-out error", "error on itself", "gain from the last doubling")
        return Table(header, rows, [note, *self.notices])

    def records(self) -> Records:
        rows = [(text, *astuple(point)) for text, points in self.curves.items() for point in points]
        return [("calibration", "samples", "tokens", "held_out_error", "seen_error"), *rows]
