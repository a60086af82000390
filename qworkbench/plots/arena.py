"""Ratings with their intervals, and the share of answers that still match the original's."""

import plotly.graph_objects as go

from qworkbench.plots.theme import FAINT, Sheet, colour, label, line
from qworkbench.results.arena import Partings, Ratings


def plot_ratings(ratings: Ratings) -> go.Figure:
    sheet = Sheet([30 * max(len(ratings), 2)])
    points = [
        go.Scatter(
            x=[own.rating],
            y=[row],
            error_x={"array": [own.interval[1] - own.rating], "color": colour(ratings.colours[name]), "width": 4},
            mode="markers",
            marker={"color": colour(ratings.colours[name]), "size": 10},
            hovertemplate="%{x:.0f}<extra></extra>",
        )
        for row, (name, own) in enumerate(ratings.items())
    ]
    names = {"tickvals": list(range(len(ratings))), "ticktext": [*map(label, ratings)]}
    sheet.chart(
        "<b>Ratings</b>, with 95% intervals",
        points,
        x={"title": "400 points higher is ten wins to one", "showgrid": True, "linecolor": FAINT},
        y={**names, "range": (len(ratings) - 0.5, -0.5), "showgrid": False, "fixedrange": True},
    )
    return sheet.figure(showlegend=False, margin={"l": 10, "r": 10, "t": 34, "b": 44})


def plot_partings(partings: Partings) -> go.Figure:
    sheet, lengths = Sheet([200]), list(range(partings.max_new_tokens + 1))
    curves = [
        go.Scatter(
            x=lengths,
            y=[sum(place is None or place >= length for place in places) / len(places) for length in lengths],
            name=label(name),
            mode="lines",
            line={**line(partings.colours[name]), "shape": "hv"},
            hovertemplate="%{y:.0%} after %{x} tokens<extra></extra>",
        )
        for name, places in partings.items()
    ]
    sheet.chart(
        f"<b>Answers that still match the original's</b>, of {len(partings.prompts)}",
        curves,
        x={"title": "tokens written"},
        y={"tickformat": ".0%", "range": (-0.02, 1.02)},
    )
    return sheet.figure(showlegend=True)
