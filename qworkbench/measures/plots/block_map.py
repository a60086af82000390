"""The map of a model: one column for each block, and one row for each projection.

The experts' rows are thin, and lie in one band for each kind of layer.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from qworkbench.measures.plots.theme import ALERT, SCALE, Sheet, go, label
from qworkbench.models.structure.patterns import one_layer

Blocks = Sequence[Mapping[str, str]]
ROW_PIXELS = 19
# An expert's row has so many pixels at most and at least. Between those, a band keeps to BAND_PIXELS.
THICKEST, THINNEST, BAND_PIXELS = 12, 3, 96
BAND_GAP = 0.25  # of a row
_EXPERT = re.compile(r"(?<=experts\.)(?:expert_)?\d+(?=\.)")


def bands(blocks: Blocks) -> dict[str, list[str]]:
    """The projections in each band, by its label, in order of first appearance: blocks need not all be alike."""
    found: dict[str, list[str]] = {}
    for projection in dict.fromkeys(projection for block in blocks for projection in block):
        found.setdefault(_EXPERT.sub("*", projection), []).append(projection)
    return dict(sorted(found.items(), key=lambda band: "*" in band[0]))


def _thickness(rows: Sequence[str]) -> float:
    """Of each row of a band, where an ordinary row's is 1."""
    return 1 if len(rows) == 1 else min(max(BAND_PIXELS / len(rows), THINNEST), THICKEST) / ROW_PIXELS


def map_height(blocks: Blocks) -> int:
    return max(round(ROW_PIXELS * sum(len(rows) * _thickness(rows) for rows in bands(blocks).values())), 96)


def block_axis(blocks: Blocks) -> dict[str, Any]:
    step = 1 if len(blocks) <= 32 else 4
    return {"range": (-0.5, len(blocks) - 0.5), "tick0": 0, "dtick": step, "tickangle": 0, "fixedrange": True}


def full_name(layer: str, blocks: Blocks) -> str:
    return one_layer(layer, [name for block in blocks for name in block.values()])


def colour_axis(sheet: Sheet, rows: int, **bar: Any) -> dict[str, Any]:
    """The one scale that the maps in the first `rows` rows share, with its bar beside them."""
    length = 1 - sheet.rows[rows - 1][0]
    place = {"y": 1, "yanchor": "top", "len": length, "ypad": 0, "x": 1.005, "thickness": 10}
    return {"colorscale": SCALE, "colorbar": {**place, "outlinewidth": 0, **bar}}


def add_map(
    sheet: Sheet,
    title: str,
    blocks: Blocks,
    values: Mapping[str, float],
    hovers: Mapping[str, str],
    *,
    row: int = 0,
    variant: str | None = None,
    selected: str | None = None,
    marks: Mapping[str, str] | None = None,
    outline: str = ALERT,
) -> None:
    """Draw `values` by layer name, with any `marks` on them. A click hands back its cell's [variant, layer]."""
    banded, selected = bands(blocks), None if selected is None else full_name(selected, blocks)
    plain = [rows[0] for rows in banded.values() if len(rows) == 1]
    ticks, traces, box, top = dict[float, str](enumerate(plain)), [], None, -0.5
    for name, rows in {"": plain, **{name: rows for name, rows in banded.items() if len(rows) > 1}}.items():
        step = _thickness(rows) if name else 1
        names = [[block.get(projection, "") for block in blocks] for projection in rows]
        cells = go.Heatmap(
            z=[[values.get(name) for name in line] for line in names],
            hovertext=[[f"{label(name)}<br>{hovers.get(name, '')}" for name in line] for line in names],
            customdata=[[[variant, name] for name in line] for line in names],
            hovertemplate="%{hovertext}<extra></extra>",
            hoverongaps=False,
            coloraxis="coloraxis",
            xgap=2,
            ygap=int(step * ROW_PIXELS > 2 * THINNEST) if name else 2,
        )
        if name:
            top += BAND_GAP
            cells.update(y0=top + step / 2, dy=step)
            ticks[top + step * len(rows) / 2] = name.replace("*", f"0–{len(rows) - 1}")
        if marks and step * ROW_PIXELS >= THICKEST:
            texts = [[marks.get(name, "") for name in line] for line in names]
            cells.update(text=texts, texttemplate="%{text}", textfont={"size": 9 if name else 11})
        for down, line in enumerate(names):
            if selected in line:
                across = line.index(selected)
                box = {"x0": across - 0.5, "x1": across + 0.5, "y0": top + down * step, "y1": top + (down + 1) * step}
        traces.append(cells)
        top += step * len(rows)
    y = {"tickvals": [*ticks], "ticktext": [*map(label, ticks.values())], "range": (top, -0.5)}
    y |= {"showgrid": False, "fixedrange": True}
    place = sheet.chart(title, traces, row=row, x={**block_axis(blocks), "showline": False}, y=y)
    if box:
        sheet.layout["shapes"].append({"type": "rect", "line": {"color": outline, "width": 3}, **box, **place})
