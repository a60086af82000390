"""One layer: its weights against the grid, and its error beside the size of each input channel."""

import plotly.graph_objects as go

from qworkbench.plots.marks import rules, stems
from qworkbench.plots.theme import NEUTRAL, Sheet, colour, label
from qworkbench.results.layers import LayerDetail

_LEFT, _RIGHT = (0, 0.46), (0.54, 1)


def plot_layer_detail(detail: LayerDetail) -> go.Figure:
    sheet = Sheet([160, 160], [80])
    hue = colour(detail.colour)
    gridded = detail.scheme is not None

    bars = go.Bar(
        x=(detail.edges[:-1] + detail.edges[1:]) / 2,
        y=detail.counts,
        marker={"color": hue, "opacity": 0.7, "line": {"width": 0}},
        showlegend=False,
        hovertemplate="%{y:,} weights near %{x:.3g}<extra></extra>",
    )
    tallest = float(detail.counts.max())
    sheet.chart(
        "<b>All weights</b> against the grid" if gridded else "<b>All weights</b>: held in float, so no grid",
        [bars, rules(detail.levels, 0, 1.05 * tallest, upright=True)],
        span=_LEFT,
        x={"title": "weight, in steps of its group's grid" if gridded else "weight"},
        y={"title": "weights", "showgrid": False, "range": (0, 1.05 * tallest)},
    )
    sheet.chart(
        "<b>The first group</b>, before and after",
        _group(detail, hue),
        row=1,
        span=_LEFT,
        x={"title": "place in the group"},
        y={"title": "weight", "showgrid": False},
    )
    sheet.chart(
        "<b>Error</b> from each input channel",
        [stems(detail.channel_error, hue)],
        span=_RIGHT,
        x={"title": "channel"},
        y={"rangemode": "tozero", "exponentformat": "none"},
    )
    sheet.chart(
        "<b>Size</b> of each input channel",
        [stems(detail.activation, NEUTRAL)],
        row=1,
        span=_RIGHT,
        x={"title": "channel", "matches": "x3"},
        y={"rangemode": "tozero", "exponentformat": "none"},
    )
    return sheet.figure(bargap=0)


def _group(detail: LayerDetail, hue: str) -> list[go.Scatter]:
    size = 6 if len(detail.group) <= 128 else 3
    dots = {"mode": "markers", "hovertemplate": "weight %{x}: %{y:.4g}<extra></extra>"}
    before = {"color": NEUTRAL, "size": size, "symbol": "circle-open"}
    return [
        rules(detail.group_levels, -1, len(detail.group), upright=False),
        go.Scatter(y=detail.group, name="original", marker=before, **dots),
        go.Scatter(y=detail.rounded_group, name=label(detail.variant), marker={"color": hue, "size": size}, **dots),
    ]
