"""The map of a model: one column for each block, and one row for each projection."""

from collections.abc import Mapping, Sequence
from typing import Any

from qworkbench.measures.plots.theme import ALERT, SCALE, Sheet, go, label
from qworkbench.models.structure.patterns import one_layer

Blocks = Sequence[Mapping[str, str]]


def projections(blocks: Blocks) -> list[str]:
    """In order of first appearance, since blocks need not all be alike."""
    return list(dict.fromkeys(projection for block in blocks for projection in block))


def map_height(blocks: Blocks) -> int:
    return max(19 * len(projections(blocks)), 96)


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
    rows, selected = projections(blocks), None if selected is None else full_name(selected, blocks)
    names = [[block.get(projection, "") for block in blocks] for projection in rows]
    cells = go.Heatmap(
        z=[[values.get(name) for name in line] for line in names],
        hovertext=[[f"{label(name)}<br>{hovers.get(name, '')}" for name in line] for line in names],
        customdata=[[[variant, name] for name in line] for line in names],
        hovertemplate="%{hovertext}<extra></extra>",
        hoverongaps=False,
        coloraxis="coloraxis",
        xgap=2,
        ygap=2,
    )
    if marks:
        cells.update(
            text=[[marks.get(name, "") for name in line] for line in names],
            texttemplate="%{text}",
            textfont={"size": 11},
        )
    ticks = {"tickvals": list(range(len(rows))), "ticktext": [label(name) for name in rows]}
    y = {**ticks, "range": (len(rows) - 0.5, -0.5), "showgrid": False, "fixedrange": True}
    place = sheet.chart(title, [cells], row=row, x={**block_axis(blocks), "showline": False}, y=y)
    for down, line in enumerate(names):
        if selected in line:
            across = line.index(selected)
            box = {"x0": across - 0.5, "x1": across + 0.5, "y0": down - 0.5, "y1": down + 0.5}
            sheet.layout["shapes"].append({"type": "rect", "line": {"color": outline, "width": 3}, **box, **place})
