"""Loss against size: each variant's KL on its worst kind of text, which decides its band."""

import math
from typing import TYPE_CHECKING

from qworkbench.core.display import size
from qworkbench.measures.plots.marks import dots
from qworkbench.measures.plots.theme import Figure, Sheet, colour, label
from qworkbench.measures.scorecard.bands import EDGES
from qworkbench.measures.scorecard.figure import error_bars, shade_bands
from qworkbench.measures.scorecard.row import KINDS

if TYPE_CHECKING:
    from qworkbench.measures.scorecard.result import Scorecard

WIDTH = 0.72  # the rest has the bands' names


def size_figure(card: "Scorecard") -> Figure:
    sheet, points, heights = Sheet([104]), [], [EDGES[0] / 2, 2 * EDGES[2]]
    rows = {name: row for name, row in card.items() if row.finished and row.worst_kind}
    for name, row in rows.items():
        hue, kind = colour(card.colours[name]), str(row.worst_kind)
        found = error_bars([row.columns[kind].kl], hue)
        hover = f"{label(name)}<br>{size(row.bytes)}, KL %{{y:.3g}} on {KINDS[kind]}"
        heights += found["y"]
        points.append(dots([row.bytes], found.pop("y"), hover, hue, 11, name=label(name), cliponaxis=False, **found))
    low, high = min(heights) / 1.6, max(heights) * 1.6
    sizes = [row.bytes for row in rows.values()] or [card.original_bytes]
    margin = max(0.2 * (max(sizes) - min(sizes)), 0.05 * max(sizes))
    x = {"range": (min(sizes) - margin, max(sizes) + margin), "tickformat": "~s", "ticksuffix": "B", "nticks": 5}
    y = {"type": "log", "range": (math.log10(low), math.log10(high)), "showgrid": False, "fixedrange": True}
    y |= {"tickvals": [1e-4, 1e-3, *EDGES, 10], "tickformat": "~g"}
    chart = sheet.chart("<b>Loss against size</b>: the worst KL", points, span=(0, WIDTH), x=x, y=y)
    shade_bands(sheet, [chart], low, high, WIDTH + 0.005)
    return sheet.figure(showlegend=False, bottom=22, top=24)
