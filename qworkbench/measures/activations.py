"""How large each layer's input channels are, summed one calibration window at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor
from transformers import PreTrainedModel

from qworkbench.core.display import ORIGINAL, Plotted, Table
from qworkbench.core.errors import whole_number
from qworkbench.core.progress import OnProgress, Progress
from qworkbench.core.record import stored
from qworkbench.data.calibration_set import Calibration
from qworkbench.measures.common.measure import BAR, measure
from qworkbench.measures.common.routing import routed, routing_notes, tokens_in_words
from qworkbench.measures.plots.block_map import add_map, colour_axis, full_name, map_height
from qworkbench.measures.plots.marks import curve, dots
from qworkbench.measures.plots.theme import ACCENT, ALERT, FAINT, Figure, Sheet, Trace, label
from qworkbench.models.finite import non_finite_error
from qworkbench.models.hooks import rows, watching
from qworkbench.models.images import ids_of
from qworkbench.models.structure.blocks import Structure
from qworkbench.models.structure.catcher import BlockInputCatcher

if TYPE_CHECKING:
    from qworkbench.study import Study


OUTLIER_RATIO = 6.0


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
    expert_tokens: for each layer of an expert, how many of the `tokens` it was sent. With none, it has no sizes.
    """

    text: str
    samples: int
    total_samples: int
    tokens: int
    blocks: tuple[Mapping[str, str], ...]
    layers: Mapping[str, ChannelSizes]
    expert_tokens: Mapping[str, int] | None = None

    @property
    def protocol(self) -> str:
        """What results must share to be compared: the text."""
        return self.text

    @property
    def outlier_ratios(self) -> dict[str, float]:
        """Each layer's largest input channel over its median one."""
        return {name: _outlier_ratio(sizes) for name, sizes in self.layers.items()}

    def table(self) -> Table:
        worst = sorted(self.layers.items(), key=lambda item: -item[1].peak.max())[:5]
        rows = [
            (name, f"{np.median(sizes.rms):.3g}", f"{sizes.peak.max():.4g}", str(len(sizes.outliers)))
            for name, sizes in worst
        ]
        note = f"The layers with the largest inputs, over {self.tokens:,} tokens of {self.text}."
        return Table(
            ("layer", "median channel", "largest value", "outlier channels"),
            rows,
            [note, *routing_notes(self.expert_tokens)],
        )

    def figure(self, *, layer: str | None = None) -> Figure:
        """layer: the one to show channel by channel; by default, that with the worst outlier."""
        ratios = self.outlier_ratios
        layer = layer and full_name(layer, self.blocks)
        layer = layer if layer in ratios else max(ratios, key=ratios.__getitem__)
        sizes = self.layers[layer]

        sheet = Sheet([map_height(self.blocks), 190], [68])
        hovers = {
            name: f"largest: {ratio:.1f}× the median<br>outliers: {len(self.layers[name].outliers)}"
            + tokens_in_words(name, self.expert_tokens)
            for name, ratio in ratios.items()
        }
        shades = {name: float(np.log10(ratio)) for name, ratio in ratios.items()}
        title = "<b>Outliers by block</b>: the largest input channel over the median one"
        add_map(sheet, title, self.blocks, shades, hovers, selected=layer)
        sheet.chart(
            f"<b>Input channels</b> of {label(layer)}",
            _channels(sizes),
            row=1,
            span=(0, 0.66),
            x={"title": "channel"},
            y={"title": "size", "type": "log", "dtick": 1, "exponentformat": "none"},
        )
        sheet.chart(
            "<b>Settling</b>: change per sample",
            [_settling(sizes)],
            row=1,
            span=(0.74, 1),
            x={"title": "samples", "range": (0.5, self.total_samples + 0.5), "tickformat": "d"},
            y={"tickformat": ".1~%", "rangemode": "tozero", "range": None if sizes.changes else (0, 0.1)},
        )
        marks = [1, 3, 10, 30, 100, 300, 1000, 10000]
        scale = colour_axis(sheet, 1, tickvals=np.log10(marks).tolist(), ticktext=[f"{mark}×" for mark in marks])
        return sheet.figure(coloraxis={**scale, "cmin": 0, "cmax": max(1.0, *shades.values())})


@measure("Activations", order=13, calibrated=True, extent=lambda found: found.samples)
def activations(study: "Study", samples: int | None = None, *, progress: OnProgress = BAR) -> Activations:
    """Each layer's input sizes over the first `samples` calibration windows. It goes on from the last call."""
    calibration = study.calibration or study.calibrate()
    total = len(calibration.windows)
    samples = total if samples is None else whole_number("samples", samples, 1, total)
    meter = study.calibration_cache.get(ActivationMeter)
    if meter is None or meter.samples > samples:
        meter = study.calibration_cache[ActivationMeter] = ActivationMeter(study.model, study.structure, calibration)
    return meter.advance_to(samples, progress)


class ActivationMeter:
    """Sums the sizes one window at a time, so that a later call can go on from an earlier one."""

    def __init__(self, model: PreTrainedModel, structure: Structure, calibration: Calibration) -> None:
        self.samples = 0
        self._tokens = 0
        self._catcher = BlockInputCatcher(model)
        self._structure = structure
        self._calibration = calibration
        self._linear_groups = {group.layers[0].name: group for group in structure.all_linear_groups}
        self._counts = dict.fromkeys(self._linear_groups, 0)
        self._sizes: dict[str, ChannelSizes] = {}

    def advance_to(self, samples: int, report: OnProgress) -> Activations:
        while self.samples < samples:
            self._add(self._calibration.windows[self.samples])
            report(Progress("Reading", self.samples, samples, "samples"))
        return Activations(
            text=self._calibration.text,
            samples=self.samples,
            total_samples=len(self._calibration.windows),
            tokens=self._tokens,
            blocks=self._structure.layout,
            layers={
                layer.name: self._sizes[name]
                for name, linear_group in self._linear_groups.items()
                for layer in linear_group.layers
                if name in self._sizes
            },
            expert_tokens={
                layer.name: self._counts[name]
                for name, linear_group in self._linear_groups.items()
                for layer in linear_group.layers
                if name not in self._structure.dense_layers
            }
            or None,
        )

    def _add(self, window: Sequence[int]) -> None:
        sizes, counts = dict(self._sizes), dict(self._counts)

        def observe(name: str, given: Tensor, output: Any) -> None:
            if not len(X := rows(given) if name in self._structure.dense_layers else routed(given)):
                return
            mean_square, peak = X.square().mean(0).cpu().numpy(), X.abs().amax(0).cpu().numpy()
            sizes[name] = _merged(sizes.get(name), counts[name], mean_square, peak, len(X))
            counts[name] += len(X)

        ids = ids_of(window)
        with watching({name: self._catcher.model.get_submodule(name) for name in self._linear_groups}, observe):
            if not self._catcher.final_stream(ids).isfinite().all():
                raise non_finite_error(ORIGINAL, self._catcher.model, ids)
        # Changed only now, so that an interrupted window counts for nothing.
        self._sizes, self._counts = sizes, counts
        self._tokens, self.samples = self._tokens + len(window), self.samples + 1


def _merged(
    old: ChannelSizes | None, before: int, mean_square: np.ndarray, peak: np.ndarray, tokens: int
) -> ChannelSizes:
    if old is None:
        return ChannelSizes(np.sqrt(mean_square), peak, ())
    rms = np.sqrt((old.rms**2 * before + mean_square * tokens) / (before + tokens))
    change = float(np.linalg.norm(rms - old.rms) / (np.linalg.norm(rms) or 1))
    return ChannelSizes(rms, np.maximum(old.peak, peak), (*old.changes, change))


def _outlier_ratio(sizes: ChannelSizes) -> float:
    alive = sizes.rms[sizes.rms > 0]  # after a ReLU, most channels may never have fired
    return float(alive.max() / np.median(alive)) if len(alive) else 1.0


def _channels(sizes: ChannelSizes) -> list[Trace]:
    hover = "channel %{x}: %{y:.3g}"
    outlier = f"outlier: over {OUTLIER_RATIO:g}× the median"
    return [
        dots(None, sizes.peak, hover, FAINT, 3, name="largest value"),
        dots(None, sizes.rms, hover, ACCENT, 4, name="root mean square"),
        dots(sizes.outliers, sizes.rms[sizes.outliers], hover, ALERT, 8, "diamond", name=outlier),
    ]


def _settling(sizes: ChannelSizes) -> Trace:
    return curve(
        list(range(2, len(sizes.changes) + 2)),
        sizes.changes,
        "sample %{x} moved the sizes by %{y:.2%}",
        {"color": ACCENT, "width": 2},
        marker={"size": 4},
        showlegend=False,
    )
