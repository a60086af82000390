"""Perplexity as the windows add up, and each variant's difference from the original."""

import plotly.graph_objects as go

from qworkbench.core.display import ORIGINAL
from qworkbench.plots.theme import FAINT, Sheet, colour, label, line
from qworkbench.results.perplexity import Scores


def plot_scores(scores: Scores) -> go.Figure:
    variants = [name for name in scores if name != ORIGINAL] if ORIGINAL in scores else []
    protocol = scores.protocol
    sheet = Sheet([240])
    curves = [
        go.Scatter(
            x=score.window_tokens.cumsum(),
            y=score.running_perplexity,
            name=label(name),
            mode="lines+markers" if len(score.window_tokens) <= 32 else "lines",
            line=line(scores.colours[name]),
            marker={"size": 5},
            hovertemplate=f"{label(name)}<br>%{{y:.3f}} after %{{x:,}} tokens<extra></extra>",
        )
        for name, score in scores.items()
    ]
    extent = f"partial run, {protocol.windows} of {protocol.total_windows}" if protocol.partial else "all"
    sheet.chart(
        f"<b>Running perplexity</b>: {extent} windows of {protocol.seq_len} tokens",
        curves,
        span=(0, 0.62 if variants else 1),
        x={"title": f"tokens of {label(protocol.text)}", "rangemode": "tozero"},
        y={"title": "perplexity"},
    )
    if variants:
        sheet.chart(
            "<b>Difference</b>, with 95% interval",
            [_difference(scores, name, row) for row, name in enumerate(variants)],
            span=(0.69, 1),
            x={
                "title": "perplexity above the original's",
                "rangemode": "tozero",
                "zeroline": True,
                "zerolinecolor": FAINT,
                "zerolinewidth": 2,
                "showgrid": True,
            },
            y={"visible": False, "range": (len(variants) - 0.4, -0.6), "fixedrange": True},
        )
    return sheet.figure(showlegend=True)


def _difference(scores: Scores, name: str, row: int) -> go.Scatter:
    difference = scores.difference(name)
    value = difference.value
    low, high = difference.interval or (value, value)
    hue = colour(scores.colours[name])
    return go.Scatter(
        x=[value],
        y=[row],
        error_x={"array": [high - value], "arrayminus": [value - low], "color": hue, "width": 4},
        text=[label(name)],
        textposition="top center",
        cliponaxis=False,
        mode="markers+text",
        marker={"color": hue, "size": 10},
        showlegend=False,
        hovertemplate="%{text}: %{x:+.3f}<extra></extra>",
    )
