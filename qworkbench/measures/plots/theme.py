"""The look that all plots share: clear backgrounds and middling greys, to suit light and dark pages."""

import html
from collections.abc import Sequence
from importlib import import_module
from typing import Any, TypeAlias

Figure: TypeAlias = Any
Trace: TypeAlias = Any


class _GraphObjects:
    """`plotly.graph_objects`, imported at the first plot, since a host that only measures may not have plotly."""

    def __getattr__(self, name: str) -> Any:
        return getattr(import_module("plotly.graph_objects"), name)


go = _GraphObjects()

# Grey for the original, then Okabe and Ito's colour-blind safe hues. Their blue is lightened for dark
# pages, their yellow darkened for light ones, and their purple made bluer, since without green it looks like the grey.
PALETTE = ("#8b919a", "#2a7fc9", "#e69f00", "#009e73", "#b478b4", "#d55e00", "#56b4e9", "#d2c35a")
NEUTRAL = PALETTE[0]
FAINT = "rgba(139, 145, 154, 0.45)"
ACCENT = "#7c6bf0"  # for data that belongs to no variant
SECOND = PALETTE[2]  # for a second series of such data
ALERT = "#e5484d"
SCALE = "Viridis"
DIVERGING = [[0, PALETTE[1]], [0.5, "rgba(139, 145, 154, 0.1)"], [1, PALETTE[5]]]

_DASHES = ("solid", "dash", "dot", "dashdot")
_TEXT = "#767d87"
_AXIS = {
    "gridcolor": "rgba(139, 145, 154, 0.18)",
    "linecolor": FAINT,
    "zeroline": False,
    "ticks": "",
    "ticklabelstandoff": 3,
    "automargin": True,
    "title": {"font": {"size": 12}, "standoff": 8},
}
_LAYOUT = {
    "font": {"family": "Inter, system-ui, sans-serif", "size": 11, "color": _TEXT},
    "paper_bgcolor": "rgba(0, 0, 0, 0)",
    "plot_bgcolor": "rgba(0, 0, 0, 0)",
    "xaxis": {**_AXIS, "showgrid": False, "showline": True},
    "yaxis": _AXIS,
    "legend": {"orientation": "h", "x": 0, "y": 0, "yref": "container", "yanchor": "bottom"},
    "hoverlabel": {"bgcolor": "#24292f", "bordercolor": "#24292f", "font": {"color": "#ffffff"}},
    "modebar": {"bgcolor": "rgba(0, 0, 0, 0)", "color": FAINT, "activecolor": _TEXT},
}
_MARGIN = {"l": 10, "r": 10, "t": 34, "b": 68}


def slot(index: int) -> int:
    """A model's place in PALETTE. Variants go round again when it runs out, and never turn grey."""
    return 0 if index == 0 else 1 + (index - 1) % (len(PALETTE) - 1)


def colour(index: int) -> str:
    return PALETTE[slot(index)]


def line(index: int) -> dict[str, Any]:
    """A model's line. Each further round of the palette has another dash."""
    lap = max(index - 1, 0) // (len(PALETTE) - 1)
    return {"color": colour(index), "dash": _DASHES[lap % len(_DASHES)], "width": 2}


def label(text: str) -> str:
    """Make any text safe to show: plotly reads tags as HTML, $…$ as TeX and %{…} as a template."""
    return html.escape(text, quote=False).replace("$", "&#36;").replace("%", "&#37;")


class Sheet:
    """A figure made of rows of charts. Sizes are in pixels, so a chart stays the same as rows are added.

    `gaps[i]` is the room between row i and the next, for tick labels and a title.
    """

    def __init__(self, heights: Sequence[int], gaps: Sequence[int] = ()) -> None:
        total = sum(heights) + sum(gaps)
        tops = [total - sum(heights[:row]) - sum(gaps[:row]) for row in range(len(heights))]
        self.rows = [((top - height) / total, top / total) for top, height in zip(tops, heights, strict=True)]
        self._charts = 0
        self._traces: list[Any] = []
        self.layout: dict[str, Any] = {
            "template": {"layout": _LAYOUT},
            "height": total + _MARGIN["t"] + _MARGIN["b"],
            "margin": _MARGIN,
            "annotations": [],
            "shapes": [],
        }

    def chart(
        self,
        title: str,
        traces: Sequence[Any],
        *,
        row: int = 0,
        span: tuple[float, float] = (0, 1),
        x: dict[str, Any] | None = None,
        y: dict[str, Any] | None = None,
    ) -> dict[str, str]:
        """Add a chart over `span` of the width. Returns the references that place a shape in it."""
        self._charts += 1
        number = str(self._charts) if self._charts > 1 else ""
        xref, yref = f"x{number}", f"y{number}"
        self.layout[f"xaxis{number}"] = {"domain": span, "anchor": yref, **(x or {})}
        self.layout[f"yaxis{number}"] = {"domain": self.rows[row], "anchor": xref, **(y or {})}
        self._traces += [trace.update(xaxis=xref, yaxis=yref) for trace in traces]
        corner = {"x": span[0], "y": self.rows[row][1], "xanchor": "left", "yanchor": "bottom", "yshift": 5}
        words = {"text": title, "font": {"size": 13}, "showarrow": False}
        self.layout["annotations"].append({"xref": "paper", "yref": "paper", **corner, **words})
        return {"xref": xref, "yref": yref}

    def figure(self, bottom: int = _MARGIN["b"], top: int = _MARGIN["t"], **layout: Any) -> Figure:
        """`bottom` is the margin under the last row, and `top` that over the first. The charts keep their heights."""
        height = self.layout["height"] + bottom + top - _MARGIN["b"] - _MARGIN["t"]
        size = {"height": height, "margin": {**_MARGIN, "b": bottom, "t": top}}
        return go.Figure(self._traces, {**self.layout, **size, **layout})
