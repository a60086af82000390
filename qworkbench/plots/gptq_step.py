"""GPTQ under way: the columns that are rounded, how far their errors have pushed the rest, and what that saves."""

import numpy as np
import plotly.graph_objects as go

from qworkbench.plots.block_map import colour_axis
from qworkbench.plots.marks import segments
from qworkbench.plots.theme import ACCENT, ALERT, DIVERGING, NEUTRAL, SECOND, Sheet
from qworkbench.results.microscope import GptqStep


def plot_gptq_step(step: GptqStep) -> go.Figure:
    sheet = Sheet([170, 190], [78])
    columns = step.start + 1 + np.arange(len(step.channels))
    moves = go.Heatmap(
        z=step.now - step.before,
        x=columns,
        coloraxis="coloraxis",
        xgap=1,
        ygap=1,
        hovertemplate="column %{x}: moved %{z:+.2f} steps<extra></extra>",
    )
    axis = {
        "title": "column, in the order of solving",
        "range": (columns[0] - 0.5, columns[-1] + 0.5),
        "fixedrange": True,
    }
    places = [
        sheet.chart(
            "<b>How far each weight has moved</b>: rounded on the left of the line, and pushed on its right",
            [moves],
            x=axis,
            y={"title": "output", "showticklabels": False, "showgrid": False, "autorange": "reversed"},
        )
    ]

    before, now, rounded = step.before[0], step.now[0], columns <= step.done
    dots = {"mode": "markers", "hovertemplate": "column %{x}: %{y:.2f}<extra></extra>"}
    levels = {"dtick": 1} if step.scheme.bits <= 4 else {}
    places.append(
        sheet.chart(
            "<b>The first output's weights</b>",
            [
                segments([[(x, a), (x, b)] for x, a, b in zip(columns, before, now, strict=True)], NEUTRAL),
                go.Scatter(
                    x=columns,
                    y=before,
                    name="original",
                    marker={"color": NEUTRAL, "size": 6, "symbol": "circle-open"},
                    **dots,
                ),
                go.Scatter(
                    x=columns[rounded],
                    y=now[rounded],
                    name="rounded",
                    marker={"color": ACCENT, "size": 7, "symbol": "square"},
                    **dots,
                ),
                go.Scatter(
                    x=columns[~rounded], y=now[~rounded], name="pushed", marker={"color": SECOND, "size": 6}, **dots
                ),
            ],
            row=1,
            span=(0, 0.6),
            x=axis,
            y={"title": "steps of the grid", **levels},
        )
    )
    curves = [
        go.Scatter(y=errors, x0=1, name=name, mode="lines", line=style, hovertemplate="%{y:.2%}<extra></extra>")
        for name, errors, style in (
            ("rounding to nearest", step.rtn_error, {"color": NEUTRAL, "width": 2, "dash": "dot"}),
            ("GPTQ", step.gptq_error, {"color": ACCENT, "width": 2}),
        )
    ]
    y = {"tickformat": ".1~%", "rangemode": "tozero"}
    places.append(
        sheet.chart("<b>Output error</b>", curves, row=1, span=(0.68, 1), x={"title": "columns rounded"}, y=y)
    )
    for place in places:
        line = {"x0": step.done + 0.5, "x1": step.done + 0.5, "y0": 0, "y1": 1, "line": {"color": ALERT, "width": 2}}
        sheet.layout["shapes"].append(
            {"type": "line", "xref": place["xref"], "yref": f"{place['yref']} domain", **line}
        )
    scale = colour_axis(sheet, 1, title={"text": "steps", "side": "right"}) | {
        "colorscale": DIVERGING,
        "cmin": -0.6,
        "cmax": 0.6,
    }
    return sheet.figure(showlegend=True, coloraxis=scale)
