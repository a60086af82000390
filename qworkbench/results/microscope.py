"""One group of weights, and one layer, seen from close by. All errors are relative."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from qworkbench.core.csv_files import Records
from qworkbench.core.display import Plotted, Table
from qworkbench.core.record import stored
from qworkbench.grids.common.scheme import Scheme


@stored("GroupRounding")
@dataclass(frozen=True, repr=False, eq=False)
class GroupRounding(Plotted):
    """A group's `weights`, the `levels` of its grid, and each weight `rounded` to the nearest.

    clip: the grid's reach, as a share of what it would take to hold every weight.
    """

    layer: str
    row: int
    group: int
    scheme: Scheme
    clip: float
    weights: np.ndarray
    rounded: np.ndarray
    levels: np.ndarray
    bits_per_weight: float
    error: float
    error_by_clip: tuple[tuple[float, float], ...]

    @property
    def levels_used(self) -> int:
        return len(np.unique(self.rounded))

    @property
    def clipped(self) -> np.ndarray:
        """Which weights lie more than half a step beyond the grid."""
        low, high = (1.5 * self.levels[end] - 0.5 * self.levels[inner] for end, inner in ((0, 1), (-1, -2)))
        slack = 0.02 * (self.levels[-1] - self.levels[-2])  # for the rounding of the scale itself
        return (self.weights < low - slack) | (self.weights > high + slack)

    def table(self) -> Table:
        rows = [
            ("group", f"{self.group} of row {self.row} in {self.layer}"),
            ("grid", f"{self.scheme.describe()}, {self.bits_per_weight:.2f} bits per weight"),
            ("error", f"{self.error:.1%}"),
            ("levels used", f"{self.levels_used} of {len(self.levels)}"),
            ("weights clipped", f"{self.clipped.sum()} of {len(self.weights)}"),
        ]
        return Table((), rows)

    def records(self) -> Records:
        return [("weight", "rounded"), *zip(self.weights.tolist(), self.rounded.tolist(), strict=True)]


@stored("MethodTrial")
@dataclass(frozen=True, eq=False)
class MethodTrial:
    """The maps are pooled: `weight_map` is outputs × inputs, and `output_map` outputs × held-out tokens."""

    output_error: float
    weight_error: float
    weight_map: np.ndarray
    output_map: np.ndarray


@stored("Microscope")
@dataclass(frozen=True, repr=False, eq=False)
class Microscope(Plotted):
    """One layer of the original, quantized by itself. `trials` are by method, on `rows` of its outputs.

    weights: a pooled map of their sizes. activation: each input channel's. spectrum: the Hessian's eigenvalues.
    salient: the 1% of channels with the largest inputs.
    protection: the output error of plain rounding if 1% of channels stay exact, by how they are chosen.
    """

    layer: str
    shape: tuple[int, int]
    rows: int
    scheme: Scheme
    weights: np.ndarray
    activation: np.ndarray
    spectrum: np.ndarray
    trials: Mapping[str, MethodTrial]
    salient: tuple[int, ...]
    protection: Mapping[str, float]
    calibration_tokens: int
    held_out_tokens: int
    notices: tuple[str, ...] = ()

    def table(self) -> Table:
        rows = [(name, f"{t.output_error:.2%}", f"{t.weight_error:.2%}") for name, t in self.trials.items()]
        kept = [(name, error) for name, error in self.protection.items() if name != "none"]
        rows += [(f"rtn, keeping 1% of channels: {name}", f"{error:.2%}", "") for name, error in kept]
        part = "" if self.rows == self.shape[0] else f" {self.rows} of its {self.shape[0]} outputs are used."
        note = (
            f"{self.layer} at {self.scheme.describe()}, solved on {self.calibration_tokens:,} calibration tokens "
            f"and judged on {self.held_out_tokens:,} held-out ones.{part}"
        )
        return Table(("method", "output error", "weight error"), rows, [note, *self.notices])

    def records(self) -> Records:
        rows = [(name, trial.output_error, trial.weight_error) for name, trial in self.trials.items()]
        kept = [(f"rtn keeping {name}", error, None) for name, error in self.protection.items()]
        return [("method", "output_error", "weight_error"), *rows, *kept]


@stored("GptqStep")
@dataclass(frozen=True, repr=False, eq=False)
class GptqStep(Plotted):
    """A few outputs of a layer once GPTQ has rounded `done` columns, largest inputs first.

    before, now: the weights in steps of their grid, from the solver's column `start` on. `channels` names those.
    gptq_error, rtn_error: the output error on calibration after each column, with later ones making up or not.
    """

    layer: str
    scheme: Scheme
    done: int
    start: int
    channels: np.ndarray
    before: np.ndarray
    now: np.ndarray
    gptq_error: np.ndarray
    rtn_error: np.ndarray

    def table(self) -> Table:
        errors = (f"{own[self.done - 1] if self.done else 0:.2%}" for own in (self.gptq_error, self.rtn_error))
        rows = [
            ("layer", f"{self.layer} at {self.scheme.describe()}"),
            ("columns rounded", f"{self.done:,} of {len(self.gptq_error):,}"),
            *zip(("output error so far", "if nothing made up for it"), errors, strict=True),
        ]
        return Table((), rows)

    def records(self) -> Records:
        errors = zip(self.gptq_error.tolist(), self.rtn_error.tolist(), strict=True)
        return [("columns", "gptq_error", "rtn_error"), *((done, *pair) for done, pair in enumerate(errors, 1))]
