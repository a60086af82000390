"""The estimated KL of every layer; each block's, beside what was measured; and how well the two agree."""

import math

import plotly.graph_objects as go

from qworkbench.plots.block_map import add_map, block_axis, colour_axis, map_height
from qworkbench.plots.theme import ACCENT, FAINT, NEUTRAL, Sheet, colour, label
from qworkbench.results.sensitivity import Sensitivity

DECADES = 3  # a layer that matters less than this far below the worst has the faintest colour
_LOG = {"type": "log", "exponentformat": "power", "dtick": 1}


def plot_sensitivity(result: Sensitivity, *, layer: str | None = None) -> go.Figure:
    sheet, hue = Sheet([map_height(result.blocks), 200], [66]), colour(result.colour)
    top = math.log10(max(*result.estimate.values(), 1e-12))
    shades = {name: math.log10(max(kl, 10 ** (top - DECADES))) for name, kl in result.estimate.items()}
    hovers = {
        name: f"estimated {kl:.2e}" + (f", measured {result.only[name]:.2e}" if name in result.only else "")
        for name, kl in result.estimate.items()
    }
    title = f"<b>{label(result.variant)}</b>: estimated KL with only this layer quantized"
    add_map(sheet, title, result.blocks, shades, hovers, variant=result.variant, selected=layer)

    estimates, whole = result.block_estimate, result.whole or 0
    measured = {index: name for index, name in enumerate(estimates) if name in result.only}
    dots = {"x": list(measured), "mode": "markers", "hovertemplate": "block %{x}: %{y:.2e}<extra></extra>"}
    by_block = [
        go.Bar(
            y=list(estimates.values()),
            name="estimate",
            marker={"color": hue, "opacity": 0.45},
            hovertemplate=dots["hovertemplate"],
        ),
        go.Scatter(
            y=[result.only[n] for n in measured.values()],
            name="only this quantized",
            marker={"color": hue, "size": 7},
            **dots,
        ),
        go.Scatter(
            y=[whole - result.all_but[n] for n in measured.values()],
            name="saved by restoring it",
            marker={"color": NEUTRAL, "size": 7, "symbol": "diamond-open"},
            **dots,
        ),
    ]
    axis = {**block_axis(result.blocks), "title": "block", "dtick": max(1, len(result.blocks) // 15)}
    sheet.chart(
        "<b>KL by block</b>", by_block, row=1, span=(0, 0.6 if result.only else 1), x=axis, y={"exponentformat": "none"}
    )
    if result.only:
        _agreement(sheet, result)
    powers = range(math.ceil(top - DECADES), math.floor(top) + 1)
    scale = colour_axis(sheet, 1, tickvals=list(powers), ticktext=[f"10<sup>{power}</sup>" for power in powers])
    return sheet.figure(showlegend=True, coloraxis=scale)


def _agreement(sheet: Sheet, result: Sensitivity) -> None:
    traces, words, values = [], [], []
    for kind, estimates, style in (
        ("layers", result.estimate, {"color": ACCENT, "size": 6, "opacity": 0.75}),
        ("blocks", result.block_estimate, {"color": colour(result.colour), "size": 7, "symbol": "square"}),
    ):
        names = [name for name in estimates if result.only.get(name, 0) > 0 and estimates[name] > 0]
        x, y = [estimates[name] for name in names], [result.only[name] for name in names]
        hover = {"text": [*map(label, names)], "hovertemplate": "%{text}<extra></extra>"}
        traces.append(go.Scatter(x=x, y=y, name=kind, mode="markers", marker=style, **hover))
        values += x + y
        if (agreement := result.agreement(kind)) is not None:
            words.append(f"{agreement:.2f} for {kind}")
    ends = [min(values, default=1) / 2, 2 * max(values, default=1)]
    diagonal = go.Scatter(
        x=ends, y=ends, mode="lines", line={"color": FAINT, "width": 1}, showlegend=False, hoverinfo="skip"
    )
    title = f"<b>Rank correlation</b>: {', '.join(words)}" if words else "<b>Measured against estimated</b>"
    sheet.chart(
        title,
        [diagonal, *traces],
        row=1,
        span=(0.7, 1),
        x={"title": "estimated", **_LOG},
        y={"title": "measured", **_LOG},
    )
