"""The KL of each token; what restoring each layer does for one; and a repair, before and after."""

import plotly.graph_objects as go

from qworkbench.plots.block_map import add_map, colour_axis, map_height
from qworkbench.plots.marks import named_bars, spans
from qworkbench.plots.theme import ACCENT, DIVERGING, NEUTRAL, Sheet, colour, label
from qworkbench.results.tokens import Blame, Repair, TokenDamage, visible


def plot_damage(damage: TokenDamage) -> go.Figure:
    sheet, places = Sheet([170]), list(range(damage.first, len(damage.ids)))
    pieces, named = [label(visible(damage.pieces[i])) for i in places], set(damage.worst[:3])
    bars = go.Bar(
        x=places,
        y=damage.kl[damage.first :],
        text=[piece if i in named else "" for i, piece in zip(places, pieces, strict=True)],
        textposition="outside",
        constraintext="none",
        cliponaxis=False,
        hovertext=pieces,
        marker={"color": colour(damage.colour)},
        hovertemplate="%{hovertext}: %{y:.3f}<extra></extra>",
    )
    sheet.chart(f"<b>{label(damage.variant)}</b>: KL at each token", [bars], x={"title": "place in the text"})
    return sheet.figure()


def plot_blame(blame: Blame, *, layer: str | None = None) -> go.Figure:
    sheet = Sheet([map_height(blame.blocks)])
    shares = {name: blame.share(name) for name in blame.repairs}
    hovers = {name: f"restoring it {'removes' if s >= 0 else 'adds'} {abs(s):.0%}" for name, s in shares.items()}
    token = label(visible(blame.damage.pieces[blame.token]))
    title = f"<b>“{token}”</b>: the share of its KL that restoring a layer removes"
    add_map(sheet, title, blame.blocks, shares, hovers, variant=blame.variant, selected=layer, outline=ACCENT)
    reach = max(*shares.values(), 0.01)
    scale = colour_axis(sheet, 1, tickformat=".0%") | {"colorscale": DIVERGING, "cmin": -reach, "cmax": reach}
    return sheet.figure(coloraxis=scale, margin={"l": 10, "r": 10, "t": 34, "b": 26})


def plot_repair(repair: Repair) -> go.Figure:
    sheet = Sheet([62])
    charts = (
        ("KL of the token", repair.token_kl, ".3f"),
        ("KL of its text", repair.text_kl, ".4f"),
        ("Held-out KL", repair.held_out_kl, ".4f"),
        ("Megabytes", [count / 1e6 for count in repair.bytes], ",.2f"),
    )
    for (title, pair, digits), span in zip(charts, spans(len(charts), gap=0.07), strict=True):
        values = dict(zip(("before", "after"), pair, strict=True))
        named_bars(sheet, f"<b>{title}</b>", values, [NEUTRAL, colour(repair.colour)], digits, span=span, room=1.45)
    return sheet.figure(showlegend=False, margin={"l": 10, "r": 10, "t": 34, "b": 10})
