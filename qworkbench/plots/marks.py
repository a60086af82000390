"""Small traces and charts that several plots are made of."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go

from qworkbench.plots.theme import FAINT, Sheet, label


def spans(count: int, gap: float) -> list[tuple[float, float]]:
    """Equal shares of a sheet's width."""
    width = (1 - gap * (count - 1)) / count
    return [(i * (width + gap), min(1, i * (width + gap) + width)) for i in range(count)]


def segments(lines: Sequence[Sequence[tuple[Any, Any]]], hue: str) -> go.Scatter:
    """Many short lines, as a single trace with gaps."""
    x, y = np.array([point for line in lines for point in (*line, (np.nan, np.nan))], dtype=float).T
    return go.Scatter(x=x, y=y, mode="lines", line={"color": hue, "width": 1}, showlegend=False, hoverinfo="skip")


def rules(levels: np.ndarray, start: float, end: float, *, upright: bool) -> go.Scatter:
    """One thin line at each level of a grid, as a single trace with gaps."""
    at = [value for level in levels.tolist() for value in (level, level, None)]
    along = [start, end, None] * len(levels)
    x, y = (at, along) if upright else (along, at)
    style = {"color": FAINT, "width": 1 if len(levels) <= 32 else 0.3}
    return go.Scatter(x=x, y=y, mode="lines", line=style, name="grid level", showlegend=upright, hoverinfo="skip")


def stems(values: np.ndarray, hue: str) -> go.Scatter:
    """Drawn as a line, because bars thinner than a pixel would hide the very spikes that matter."""
    return go.Scatter(
        y=values,
        mode="lines",
        line={"color": hue, "width": 1, "shape": "hvh"},
        fill="tozeroy",
        showlegend=False,
        hovertemplate="channel %{x}: %{y:.3g}<extra></extra>",
    )


def named_bars(
    sheet: Sheet,
    title: str,
    values: Mapping[str, float],
    hues: Sequence[str],
    digits: str,
    *,
    row: int = 0,
    span: tuple[float, float],
    most: float | None = None,
    room: float = 1.2,
    named: bool = True,
    hovers: Sequence[str] | None = None,
) -> None:
    """Lying bars, each with its name and its value. The axis reaches `room` times `most`, to fit the values in."""
    bars = go.Bar(
        x=list(values.values()),
        orientation="h",
        width=0.68,
        marker={"color": list(hues), "cornerradius": 3},
        text=[f"{value:{digits}}" for value in values.values()],
        textposition="outside",
        constraintext="none",
        cliponaxis=False,
        hoverinfo="text" if hovers else "skip",
        hovertext=hovers,
    )
    names = {"tickvals": list(range(len(values))), "ticktext": [*map(label, values)], "showticklabels": named}
    y = {**names, "range": (len(values) - 0.5, -0.5), "showgrid": False, "showline": True, "fixedrange": True}
    x = {"visible": False, "range": (0, room * (most or max(values.values()) or 1)), "fixedrange": True}
    sheet.chart(title, [bars], row=row, span=span, x=x, y=y)
