"""The width that a budget gives each layer, and every variant's quality against its bytes."""

import plotly.graph_objects as go

from qworkbench.plots.block_map import add_map, colour_axis, map_height
from qworkbench.plots.theme import FAINT, Sheet, colour, label
from qworkbench.results.budget import Allocation, Frontier


def plot_allocation(allocation: Allocation, *, layer: str | None = None) -> go.Figure:
    sheet, pinned = Sheet([map_height(allocation.blocks) + 14]), set(allocation.pinned)
    hovers = {
        name: f"{bits} bits{', pinned' * (name in pinned)}; estimated KL {allocation.harm[name]:.1e}"
        for name, bits in allocation.widths.items()
    }
    marks = {name: f"<b>[{bits}]</b>" if name in pinned else str(bits) for name, bits in allocation.widths.items()}
    title = "<b>Bits for each layer</b>" + (", with pins in brackets" if pinned else "")
    add_map(sheet, title, allocation.blocks, allocation.widths, hovers, selected=layer, marks=marks)
    scale = colour_axis(sheet, 1, dtick=1) | {"cmin": 2, "cmax": 8}
    return sheet.figure(coloraxis=scale, margin={"l": 10, "r": 10, "t": 34, "b": 26})


def plot_frontier(frontier: Frontier) -> go.Figure:
    sheet, best = Sheet([240]), frontier.best
    steps = go.Scatter(
        x=[frontier[name].bytes / 1e6 for name in best],
        y=[frontier[name].kl for name in best],
        name="the frontier",
        mode="lines",
        line={"color": FAINT, "width": 2, "shape": "hv"},
        hoverinfo="skip",
    )
    points = [
        go.Scatter(
            x=[point.bytes / 1e6],
            y=[point.kl],
            error_y={"array": [point.kl_stderr or 0], "color": colour(frontier.colours[name]), "width": 0},
            name=label(name),
            customdata=[[name]],
            mode="markers",
            cliponaxis=False,
            marker={
                "color": colour(frontier.colours[name]),
                "size": 11,
                "symbol": "circle" if name in best else "circle-open",
                "line": {"width": 2 * (name not in best)},
            },
            hovertemplate=f"{label(name)}<br>KL %{{y:.4f}} at %{{x:,.1f}} MB<extra></extra>",
        )
        for name, point in frontier.items()
    ]
    sheet.chart(
        "<b>Quality against size</b>: a hollow point is beaten on both by another",
        [steps, *points],
        x={"title": "megabytes, with scales and embeddings"},
        y={"title": "KL from the original", "rangemode": "tozero"},
    )
    return sheet.figure(showlegend=True)
