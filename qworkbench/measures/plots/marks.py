"""Small traces and charts that several plots are made of."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from qworkbench.measures.plots.theme import FAINT, Sheet, Trace, go, label


def spans(count: int, gap: float) -> list[tuple[float, float]]:
    """Equal shares of a sheet's width."""
    width = (1 - gap * (count - 1)) / count
    return [(i * (width + gap), min(1, i * (width + gap) + width)) for i in range(count)]


def dots(x: Any, y: Any, hover: str | None, hue: str, size: Any, symbol: str = "circle", **trace: Any) -> Trace:
    """Points. `hover` is a template, such as "%{y:.2f}"."""
    marker = {"color": hue, "size": size, "symbol": symbol}
    return go.Scatter(x=x, y=y, marker=marker, **{"mode": "markers", **_hover(hover), **trace})


def curve(x: Any, y: Any, hover: str | None, line: Mapping[str, Any], **trace: Any) -> Trace:
    """A line. With a `marker`, its points are drawn too."""
    mode = "lines+markers" if trace.get("marker") else "lines"
    return go.Scatter(x=x, y=y, line=line, mode=mode, **_hover(hover), **trace)


def _hover(template: str | None) -> dict[str, str]:
    return {"hovertemplate": f"{template}<extra></extra>"} if template else {"hoverinfo": "skip"}


def segments(lines: Sequence[Sequence[tuple[Any, Any]]], hue: str) -> Trace:
    """Many short lines, as a single trace with gaps."""
    x, y = np.array([point for line in lines for point in (*line, (np.nan, np.nan))], dtype=float).T
    return curve(x, y, None, {"color": hue, "width": 1}, showlegend=False)


def rules(levels: np.ndarray, start: float, end: float, *, upright: bool) -> Trace:
    """One thin line at each level of a grid, as a single trace with gaps."""
    at = [value for level in levels.tolist() for value in (level, level, None)]
    along = [start, end, None] * len(levels)
    x, y = (at, along) if upright else (along, at)
    style = {"color": FAINT, "width": 1 if len(levels) <= 32 else 0.3}
    return curve(x, y, None, style, name="grid level", showlegend=upright)


def stems(values: np.ndarray, hue: str) -> Trace:
    """Drawn as a line, because bars thinner than a pixel would hide the very spikes that matter."""
    return curve(
        None,
        values,
        "channel %{x}: %{y:.3g}",
        {"color": hue, "width": 1, "shape": "hvh"},
        fill="tozeroy",
        showlegend=False,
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
