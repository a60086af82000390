"""One group's weights on a number line, each falling to its level; and what clipping does to their error."""

import numpy as np
import plotly.graph_objects as go

from qworkbench.plots.marks import rules, segments
from qworkbench.plots.theme import ACCENT, ALERT, NEUTRAL, Sheet
from qworkbench.results.microscope import GroupRounding


def plot_group(group: GroupRounding) -> go.Figure:
    sheet = Sheet([230])
    # Each weight has a height of its own, so that neighbours do not hide each other.
    heights = np.linspace(0.42, 1, len(group.weights))
    clipped, dot = group.clipped, 7 if len(group.weights) <= 128 else 4
    falls = [[(w, h), (r, 0.08)] for w, h, r in zip(group.weights, heights, group.rounded, strict=True)]
    used, counts = np.unique(group.rounded, return_counts=True)
    hover = "weight %{x:.4g}<extra></extra>"
    reach = 1.14 * float(np.abs(group.weights).max() or 1)
    sheet.chart(
        "<b>The weights</b>, and the level that each is rounded to",
        [
            rules(group.levels, 0, 1.06, upright=True),
            segments(falls, "rgba(124, 107, 240, 0.28)"),
            *(
                go.Scatter(
                    x=group.weights[own],
                    y=heights[own],
                    name=name,
                    mode="markers",
                    marker={"color": hue, "size": dot, "symbol": symbol},
                    hovertemplate=hover,
                )
                for name, own, hue, symbol in (
                    ("weight", ~clipped, NEUTRAL, "circle"),
                    ("clipped", clipped, ALERT, "x"),
                )
            ),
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
    clips, errors = zip(*group.error_by_clip, strict=True)
    common = {"showlegend": False, "hovertemplate": "%{y:.1%} at %{x:.2f}<extra></extra>"}
    sheet.chart(
        "<b>Error</b> at each clip",
        [
            go.Scatter(x=clips, y=errors, mode="lines", line={"color": NEUTRAL, "width": 1.5}, **common),
            go.Scatter(
                x=[group.clip],
                y=[group.error],
                mode="markers",
                marker={"color": ACCENT, "size": 11},
                cliponaxis=False,
                **common,
            ),
        ],
        span=(0.76, 1),
        x={"title": "clip"},
        y={"tickformat": ".0%", "rangemode": "tozero"},
    )
    return sheet.figure(showlegend=True)
