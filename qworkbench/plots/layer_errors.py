"""Where the error is: a map for each variant, all on one scale, and the error by depth."""

from statistics import fmean

import plotly.graph_objects as go

from qworkbench.core.errors import SettingError, choices
from qworkbench.plots.block_map import Blocks, add_map, block_axis, colour_axis, map_height
from qworkbench.plots.theme import Sheet, colour, label, line
from qworkbench.results.layers import LayerErrors, VariantErrors

# Each is a field of VariantErrors.
METRICS = {
    "accumulated": "How far the variant has drifted by this point, with all earlier layers' errors included.",
    "local": "Each layer alone, on the original's inputs. A method may raise this to cancel earlier error.",
    "weight": "How far the weights moved. It involves no text, and says least about quality.",
}


def plot_layer_errors(errors: LayerErrors, *, metric: str = "accumulated", layer: str | None = None) -> go.Figure:
    """metric: "accumulated", "local" or "weight". layer: one to outline."""
    if not isinstance(metric, str) or metric not in METRICS:
        raise SettingError(f"There is no metric {metric!r}.", choices(metric, METRICS))
    if not errors:
        raise SettingError("These errors hold no variant.", "Measure one with study.layer_errors().")

    maps = len(errors)
    sheet = Sheet([map_height(errors.blocks)] * maps + [150], [60] * maps)
    for row, (name, entry) in enumerate(errors.items()):
        values = getattr(entry, metric)
        hovers = {key: f"{metric} error: {value:.2%}" for key, value in values.items()}
        dot = f'<span style="color:{colour(errors.colours[name])}">●</span>'
        title = f"{dot} <b>{label(name)}</b>: {metric} error of each layer"
        add_map(sheet, title, errors.blocks, values, hovers, row=row, variant=name, selected=layer)

    curves = [
        go.Scatter(
            y=_by_depth(entry, metric, errors.blocks),
            name=label(name),
            mode="lines+markers",
            line=line(errors.colours[name]),
            marker={"size": 5},
            hovertemplate=f"{label(name)}<br>block %{{x}}: %{{y:.2%}}<extra></extra>",
        )
        for name, entry in errors.items()
    ]
    meaning = "the residual stream after each block" if metric == "accumulated" else "the mean of each block"
    sheet.chart(
        f"<b>Error by depth</b>: {meaning}",
        curves,
        row=maps,
        x={**block_axis(errors.blocks), "title": "block"},
        y={"title": "relative error", "tickformat": ".1~%", "rangemode": "tozero"},
    )
    largest = max(max(getattr(entry, metric).values(), default=0) for entry in errors.values())
    scale = {**colour_axis(sheet, maps, tickformat=".1~%"), "cmin": 0, "cmax": largest or 1}
    return sheet.figure(coloraxis=scale, showlegend=True)


def _by_depth(entry: VariantErrors, metric: str, blocks: Blocks) -> list[float]:
    if metric == "accumulated":
        return list(entry.stream)
    values = getattr(entry, metric)
    finished = blocks[: len(entry.stream)]
    return [fmean([values[name] for name in block.values() if name in values] or [0]) for block in finished]
