"""Bars for each model's decoding rate, first-token latency and memory: one row of charts for each workload."""

import plotly.graph_objects as go

from qworkbench.plots.theme import FAINT, Sheet, colour, label
from qworkbench.results.speed import Speeds

BAR_HEIGHT = 34
# The figure, its title, its unit, how it is printed, and its share of the width.
CHARTS = (
    ("decode_tokens_per_s", "Decoding", "tokens/s, higher is better", ",.1f", (0, 0.42)),
    ("first_token_ms", "First token", "ms", ",.0f", (0.47, 0.71)),
    ("peak_memory_gb", "Peak memory", "GB", ".2f", (0.76, 1)),
)


def plot_speeds(speeds: Speeds) -> go.Figure:
    workloads = list(dict.fromkeys(timing.workload for timings in speeds.values() for timing in timings))
    names = list(speeds.colours)
    sheet = Sheet([BAR_HEIGHT * len(names) + 8] * len(workloads), [84] * (len(workloads) - 1))
    for row, workload in enumerate(workloads):
        timings = {name: timing for name, own in speeds.items() for timing in own if timing.workload == workload}
        for figure, title, unit, digits, span in CHARTS:
            values, first = [getattr(timing, figure) for timing in timings.values()], span[0] == 0
            bars = go.Bar(
                x=values,
                y=[names.index(name) for name in timings],
                orientation="h",
                width=0.68,
                marker={"color": [colour(speeds.colours[name]) for name in timings], "cornerradius": 3},
                text=[f"{value:{digits}}" for value in values],
                textposition="outside",
                cliponaxis=False,
                hoverinfo="text" if first else "skip",
                hovertext=["trials from {:,.1f} to {:,.1f}".format(*t.decode_range) for t in timings.values()],
            )
            rows = {"tickvals": list(range(len(names))), "ticktext": [*map(label, names)], "showticklabels": first}
            sheet.chart(
                f"<b>{title}</b>: {workload}" if first else f"<b>{title}</b>",
                [bars],
                row=row,
                span=span,
                x={"title": unit, "range": (0, 1.22 * max(values)), "showticklabels": False, "showline": False},
                y={**rows, "range": (len(names) - 0.5, -0.5), "showgrid": False, "showline": True, "linecolor": FAINT},
            )
    return sheet.figure(showlegend=False, dragmode=False)
