"""The scorecard's plot: KL by kind of text, and against position, over the verdict's bands."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from qworkbench.measures.common.statistics import Estimate
from qworkbench.measures.plots.marks import curve, dots
from qworkbench.measures.plots.theme import Figure, Sheet, colour, label, line
from qworkbench.measures.scorecard.bands import BANDS, EDGES
from qworkbench.measures.scorecard.page import BAND_COLOURS
from qworkbench.measures.scorecard.row import KINDS

if TYPE_CHECKING:
    from qworkbench.measures.scorecard.result import Scorecard

LEAST_KL = 1e-5  # a logarithmic axis has no place for 0


def scorecard_figure(card: "Scorecard") -> Figure:
    sheet, kinds, by_kind, by_position, heights = Sheet([250]), card.kinds, [], [], [EDGES[0] / 2, 2 * EDGES[1]]
    for place, (name, row) in enumerate(card.items()):
        hue, shared = colour(card.colours[name]), {"name": label(name), "legendgroup": label(name)}
        hover, aside = f"{label(name)}<br>KL %{{y:.3g}}", 0.6 * ((place + 0.5) / len(card) - 0.5)
        points = error_bars([column.kl for column in row.columns.values()], hue)
        by_kind.append(
            dots(
                [kinds.index(kind) + aside for kind in row.columns], points.pop("y"), hover, hue, 9, **points, **shared
            )
        )
        heights += by_kind[-1].y
        if row.long_context:
            spans = row.long_context.by_position
            points = error_bars([*spans.values()], hue) | shared | {"marker": {"size": 6}, "showlegend": False}
            by_position.append(
                curve([end for _, end in spans], points.pop("y"), hover, line(card.colours[name]), **points)
            )
            heights += by_position[-1].y
    low, high = min(heights) / 1.8, max(heights) * 1.8
    y = {"type": "log", "range": (math.log10(low), math.log10(high)), "showgrid": False, "fixedrange": True}
    y |= {"tickvals": [1e-4, 1e-3, *EDGES, 10], "tickformat": "~g"}
    x = {
        "tickvals": [*range(len(kinds))],
        "ticktext": [KINDS[kind] for kind in kinds],
        "range": (-0.5, len(kinds) - 0.5),
    }
    width = 0.56 if by_position else 0.88
    charts = [sheet.chart("<b>KL from the original</b>, with 95% interval", by_kind, span=(0, width), x=x, y=y)]
    if by_position:
        x = {
            "type": "log",
            "title": "up to this token",
            "tickvals": sorted({end for each in by_position for end in each.x}),
        }
        y = y | {"showticklabels": False}
        charts.append(sheet.chart("<b>Along one long text</b>", by_position, span=(0.59, 0.88), x=x, y=y))
    shade_bands(sheet, charts, low, high, 0.885)
    return sheet.figure(showlegend=True)


def error_bars(estimates: Sequence[Estimate], hue: str) -> dict[str, Any]:
    y = [max(each.value, LEAST_KL) for each in estimates]
    ends = [each.interval or (each.value, each.value) for each in estimates]
    above, below = ([abs(end[side] - each.value) for each, end in zip(estimates, ends, strict=True)] for side in (1, 0))
    return {"y": y, "error_y": {"array": above, "arrayminus": below, "color": hue, "width": 0, "thickness": 1.5}}


def shade_bands(sheet: Sheet, charts: Sequence[dict[str, str]], low: float, high: float, names_at: float) -> None:
    edges = [min(max(edge, low), high) for edge in (0, *EDGES, math.inf)]
    for band, (bottom, top) in zip(BANDS, pairwise(edges), strict=True):
        if top > bottom:
            fill = {"fillcolor": f"rgba({BAND_COLOURS[band]},0.09)", "line": {"width": 0}, "layer": "below"}
            sheet.layout["shapes"] += [
                {"type": "rect", "xref": f"{each['xref']} domain", "yref": each["yref"], "x0": 0, "x1": 1}
                | {"y0": bottom, "y1": top, **fill}
                for each in charts
            ]
            middle = {"xref": "paper", "x": names_at, "yref": "y", "y": math.log10(bottom * top) / 2, "xanchor": "left"}
            sheet.layout["annotations"].append({**middle, "text": band, "showarrow": False})
