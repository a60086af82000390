"""Bars for each model's decoding rate, first-token latency and memory: one row of charts for each workload."""

import plotly.graph_objects as go

from qworkbench.plots.marks import named_bars
from qworkbench.plots.theme import Sheet, colour
from qworkbench.results.speed import Speeds

BAR_HEIGHT = 34
# The figure, its title, how it is printed, and its share of the width.
CHARTS = (
    ("decode_tokens_per_s", "<b>Tokens a second</b>: {workload}", ",.1f", (0, 0.42)),
    ("first_token_ms", "<b>First token</b>, in ms", ",.0f", (0.47, 0.71)),
    ("peak_memory_gb", "<b>Peak memory</b>, in GB", ".2f", (0.76, 1)),
)


def plot_speeds(speeds: Speeds) -> go.Figure:
    workloads = list(dict.fromkeys(timing.workload for timings in speeds.values() for timing in timings))
    sheet = Sheet([BAR_HEIGHT * len(speeds.colours) + 8] * len(workloads), [50] * (len(workloads) - 1))
    for row, workload in enumerate(workloads):
        timings = {name: timing for name, own in speeds.items() for timing in own if timing.workload == workload}
        hues = [colour(speeds.colours[name]) for name in timings]
        ranges = ["trials from {:,.1f} to {:,.1f}".format(*timing.decode_range) for timing in timings.values()]
        for figure, title, digits, span in CHARTS:
            values, first = {name: getattr(timing, figure) for name, timing in timings.items()}, span[0] == 0
            heading, hovers = title.format(workload=workload), ranges if first else None
            named_bars(sheet, heading, values, hues, digits, row=row, span=span, named=first, hovers=hovers)
    return sheet.figure(showlegend=False, dragmode=False, margin={"l": 10, "r": 10, "t": 34, "b": 10})
