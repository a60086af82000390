"""What calibration sees: where the outliers are, one layer's channels, and how their sizes settle."""

import numpy as np
import plotly.graph_objects as go

from qworkbench.data.calibration_set import OUTLIER_RATIO, Activations, ChannelSizes
from qworkbench.plots.block_map import add_map, colour_axis, full_name, map_height
from qworkbench.plots.theme import ACCENT, ALERT, FAINT, Sheet, label


def plot_activations(activations: Activations, *, layer: str | None = None) -> go.Figure:
    """layer: the one to show channel by channel; by default, that with the worst outlier."""
    ratios = {name: _outlier_ratio(sizes) for name, sizes in activations.layers.items()}
    layer = max(ratios, key=ratios.__getitem__) if layer is None else full_name(layer, activations.blocks)
    sizes = activations.layers[layer]

    sheet = Sheet([map_height(activations.blocks), 190], [68])
    hovers = {
        name: f"largest: {ratio:.1f}× the median<br>outliers: {len(activations.layers[name].outliers)}"
        for name, ratio in ratios.items()
    }
    shades = {name: float(np.log10(ratio)) for name, ratio in ratios.items()}
    title = "<b>Outliers by block</b>: the largest input channel over the median one"
    add_map(sheet, title, activations.blocks, shades, hovers, selected=layer)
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
        x={"title": "samples", "range": (0.5, activations.total_samples + 0.5), "tickformat": "d"},
        y={"tickformat": ".1~%", "rangemode": "tozero", "range": None if sizes.changes else (0, 0.1)},
    )
    marks = [1, 3, 10, 30, 100, 300, 1000, 10000]
    scale = colour_axis(sheet, 1, tickvals=np.log10(marks).tolist(), ticktext=[f"{mark}×" for mark in marks])
    return sheet.figure(coloraxis={**scale, "cmin": 0, "cmax": max(1.0, *shades.values())})


def _outlier_ratio(sizes: ChannelSizes) -> float:
    alive = sizes.rms[sizes.rms > 0]  # after a ReLU, most channels may never have fired
    return float(alive.max() / np.median(alive)) if len(alive) else 1.0


def _channels(sizes: ChannelSizes) -> list[go.Scatter]:
    def dots(name: str, colour: str, size: int, symbol: str = "circle", **data: np.ndarray) -> go.Scatter:
        marker = {"color": colour, "size": size, "symbol": symbol}
        return go.Scatter(name=name, mode="markers", marker=marker, hovertemplate=hover, **data)

    hover = "channel %{x}: %{y:.3g}<extra></extra>"
    outlier = f"outlier: over {OUTLIER_RATIO:g}× the median"
    return [
        dots("largest value", FAINT, 3, y=sizes.peak),
        dots("root mean square", ACCENT, 4, y=sizes.rms),
        dots(outlier, ALERT, 8, "diamond", x=sizes.outliers, y=sizes.rms[sizes.outliers]),
    ]


def _settling(sizes: ChannelSizes) -> go.Scatter:
    return go.Scatter(
        x=list(range(2, len(sizes.changes) + 2)),
        y=sizes.changes,
        mode="lines+markers",
        line={"color": ACCENT, "width": 2},
        marker={"size": 4},
        showlegend=False,
        hovertemplate="sample %{x} moved the sizes by %{y:.2%}<extra></extra>",
    )
