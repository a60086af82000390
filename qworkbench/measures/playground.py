"""Round one real group of weights, with nothing else involved."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch

from qworkbench.core.csv_files import Records
from qworkbench.core.display import Plotted, Table
from qworkbench.core.errors import real_number, whole_number
from qworkbench.core.record import stored
from qworkbench.grids.common.qparams import min_max_qparams
from qworkbench.grids.common.scheme import Scheme
from qworkbench.measures.common.layer_inputs import fitted
from qworkbench.measures.common.measure import measure
from qworkbench.measures.plots.marks import curve, dots, rules, segments
from qworkbench.measures.plots.theme import ACCENT, ALERT, NEUTRAL, Figure, Sheet, go
from qworkbench.models.linear import weight_of
from qworkbench.planning.resolve import scheme_of
from qworkbench.recipe import Recipe

if TYPE_CHECKING:
    from qworkbench.study import Study


CLIPS = [step / 50 for step in range(15, 51)]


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
        """How many of the grid's levels some weight was rounded to."""
        return len(np.unique(self.rounded))

    @property
    def clipped(self) -> np.ndarray:
        """Which weights lie more than half a step beyond the grid."""
        low, high = (1.5 * self.levels[end] - 0.5 * self.levels[inner] for end, inner in ((0, 1), (-1, -2)))
        slack = 0.02 * (self.levels[-1] - self.levels[-2])  # for the rounding of the scale itself
        return (self.weights < low - slack) | (self.weights > high + slack)

    @property
    def protocol(self) -> str:
        """What results must share to be compared: the group, its scheme and its clipping."""
        return f"{self.layer}, row {self.row}, group {self.group}: {self.scheme.describe()}, clip {self.clip}"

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

    def figure(self) -> Figure:
        sheet = Sheet([230])
        # Each weight has a height of its own, so that neighbours do not hide each other.
        heights = np.linspace(0.42, 1, len(self.weights))
        clipped, dot = self.clipped, 7 if len(self.weights) <= 128 else 4
        falls = [[(w, h), (r, 0.08)] for w, h, r in zip(self.weights, heights, self.rounded, strict=True)]
        used, counts = np.unique(self.rounded, return_counts=True)
        hover = "weight %{x:.4g}"
        reach = 1.14 * float(np.abs(self.weights).max() or 1)
        sheet.chart(
            "<b>The weights</b>, and the level that each is rounded to",
            [
                rules(self.levels, 0, 1.06, upright=True),
                segments(falls, "rgba(124, 107, 240, 0.28)"),
                dots(self.weights[~clipped], heights[~clipped], hover, NEUTRAL, dot, name="weight"),
                dots(self.weights[clipped], heights[clipped], hover, ALERT, dot, "x", name="clipped"),
                go.Scatter(
                    x=used,
                    y=[0.08] * len(used),
                    text=counts,
                    name="rounded",
                    mode="markers",
                    marker={"color": ACCENT, "size": 5 + 13 * np.sqrt(counts / max(counts.max(), 8)), "opacity": 1},
                    hovertemplate="%{text} weights at %{x:.4g}<extra></extra>",
                ),
            ],
            span=(0, 0.68),
            x={"title": "value", "range": (-reach, reach)},
            y={"visible": False, "range": (0, 1.06), "fixedrange": True},
        )
        clips, errors = zip(*self.error_by_clip, strict=True)
        hover = "%{y:.1%} at %{x:.2f}"
        sheet.chart(
            "<b>Error</b> at each clip",
            [
                curve(clips, errors, hover, {"color": NEUTRAL, "width": 1.5}, showlegend=False),
                dots([self.clip], [self.error], hover, ACCENT, 11, cliponaxis=False, showlegend=False),
            ],
            span=(0.76, 1),
            x={"title": "clip"},
            y={"tickformat": ".0%", "rangemode": "tozero"},
        )
        return sheet.figure(showlegend=True)


@measure("One group", order=17, live=True, waits=False, exact=True)
def playground(
    study: "Study",
    layer: str | None = None,
    *,
    row: int = 0,
    group: int = 0,
    grid: str = "int",
    bits: int | None = None,
    group_size: int | str = "auto",
    symmetric: bool | None = None,
    clip: float = 1.0,
) -> GroupRounding:
    """One group of real weights, rounded to nearest. `clip` narrows the grid. It needs no calibration."""
    chosen = study.layer(layer)
    recipe = Recipe(method="rtn", grid=grid, bits=bits, group_size=group_size, symmetric=symmetric)
    scheme = scheme_of(fitted(recipe, study.structure, chosen), chosen)
    W, dtype = weight_of(study.model.get_submodule(chosen.name)), study.original.stored_dtype
    size = scheme.group_size or chosen.inputs
    row = whole_number("row", row, 0, chosen.outputs - 1)
    group = whole_number("group", group, 0, chosen.inputs // size - 1)
    clip = real_number("clip", clip, 0.05, 1)
    weights = W[row, group * size : (group + 1) * size].float().cpu()

    # One row for the clip that was asked for, and one for each clip of the curve.
    clips = torch.tensor([clip, *CLIPS], dtype=torch.float32)[:, None]
    copies = weights.expand(len(clips), -1)
    full = min_max_qparams(copies, scheme, dtype)
    qparams = full.resized(full.sizes * clips)
    rounded = qparams.round(copies).dequantize()
    errors = (rounded - copies).norm(dim=1) / weights.norm().clamp(min=1e-30)
    levels = qparams.levels.listed(qparams.zero_codes[0, 0]) * qparams.sizes[0, 0]
    return GroupRounding(
        layer=chosen.name,
        row=row,
        group=group,
        scheme=scheme,
        clip=clip,
        weights=weights.numpy().copy(),
        rounded=rounded[0].numpy(),
        levels=levels.sort().values.numpy(),
        bits_per_weight=scheme.stored_bits(1, size, 8 * dtype.itemsize) / size,
        error=float(errors[0]),
        error_by_clip=tuple(zip(CLIPS, errors[1:].tolist(), strict=True)),
    )
