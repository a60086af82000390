"""Bradley-Terry ratings: P(A beats B) = 1 / (1 + 10^((R_B − R_A) / 400)), with a tie as half a win.

The likeliest rating of an unbeaten model is infinite. So each has a broad normal prior about the mean, and we give
the most probable ratings, with intervals from the curvature there.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from qworkbench.core.csv_files import Records
from qworkbench.core.display import ByVariant, Plotted, Shown, Table
from qworkbench.core.record import stored
from qworkbench.data.conversations import Message
from qworkbench.measures.common.measure import measure
from qworkbench.measures.common.statistics import Z_95
from qworkbench.measures.plots.marks import dots
from qworkbench.measures.plots.theme import FAINT, Figure, Sheet, colour, label

if TYPE_CHECKING:
    from qworkbench.study import Study


CHOICES = ("a", "b", "tie", "both bad")

CENTRE, PRIOR_SPREAD = 1000.0, 400.0
POINTS = 400 / math.log(10)  # rating points in one unit of log odds
SHARE_OF_A = {"a": 1.0, "b": 0.0, "tie": 0.5, "both bad": 0.5}


@stored("Match")
@dataclass(frozen=True, repr=False)
class Match(Shown):
    """Two answers, with nothing to say whose they are."""

    messages: tuple[Message, ...]
    a: str
    b: str

    def table(self) -> Table:
        return Table((), [("A", self.a), ("B", self.b)])


@stored("Vote")
@dataclass(frozen=True, repr=False)
class Vote(Shown):
    """`a` and `b` name the models, and `choice` is one of CHOICES. `time` is in seconds since 1970."""

    match: Match
    a: str
    b: str
    choice: str
    time: float

    def table(self) -> Table:
        return Table((), [("A was", self.a), ("B was", self.b), ("you chose", self.choice)])


@stored("Rating")
@dataclass(frozen=True)
class Rating:
    """`interval` holds 95%. `rank` is 1 more than the number of models whose interval lies wholly above it."""

    rating: float
    interval: tuple[float, float]
    rank: int
    wins: int
    ties: int
    losses: int


@stored("Ratings")
@dataclass(frozen=True, repr=False, eq=False)
class Ratings(Plotted, ByVariant[Rating]):
    """For each model that has been voted on, best first."""

    votes: int

    def table(self) -> Table:
        rows = [
            (
                name,
                str(r.rank),
                f"{r.rating:.0f}",
                "{:.0f} to {:.0f}".format(*r.interval),
                f"{r.wins} / {r.ties} / {r.losses}",
            )
            for name, r in self.items()
        ]
        note = f"Bradley-Terry ratings. Votes: {self.votes}. Models of one rank cannot yet be told apart."
        return Table(("model", "rank", "rating", "95% interval", "won / tied / lost"), rows, [note])

    def records(self) -> Records:
        rows = [(name, r.rank, r.rating, *r.interval, r.wins, r.ties, r.losses) for name, r in self.items()]
        return [("model", "rank", "rating", "low", "high", "wins", "ties", "losses"), *rows]

    def renamed(self, old: str, new: str | None) -> Self:
        """Votes outlive a variant, and so does its rating."""
        return self if new is None else super().renamed(old, new)

    def figure(self) -> Figure:
        sheet = Sheet([30 * max(len(self), 2)])
        points = [
            dots(
                [own.rating],
                [row],
                "%{x:.0f}",
                colour(self.colours[name]),
                10,
                error_x={"array": [own.interval[1] - own.rating], "color": colour(self.colours[name]), "width": 4},
            )
            for row, (name, own) in enumerate(self.items())
        ]
        names = {"tickvals": list(range(len(self))), "ticktext": [*map(label, self)]}
        sheet.chart(
            "<b>Ratings</b>, with 95% intervals",
            points,
            x={"title": "400 points higher is ten wins to one", "showgrid": True, "linecolor": FAINT},
            y={**names, "range": (len(self) - 0.5, -0.5), "showgrid": False, "fixedrange": True},
        )
        return sheet.figure(showlegend=False, bottom=44)


@measure("Blind votes", order=9, merges=False, waits=False, extent=lambda found: found.votes)
def ratings(study: "Study") -> Ratings:
    """Each model's rating from the blind votes in `study.arena`."""
    return rate(study.arena.votes, study.colours)


def rate(votes: Sequence[Vote], colours: Mapping[str, int]) -> Ratings:
    names = list(dict.fromkeys(name for vote in votes for name in (vote.a, vote.b)))
    if not names:
        return Ratings({}, {}, 0)
    sides = np.array([[(name == vote.a) - (name == vote.b) for name in names] for vote in votes], dtype=float)
    scores, prior = np.array([SHARE_OF_A[vote.choice] for vote in votes]), (POINTS / PRIOR_SPREAD) ** 2

    strengths = np.zeros(len(names))
    for _ in range(200):  # Newton's method, in steps small enough never to overshoot far
        p = 1 / (1 + np.exp(-sides @ strengths))
        curvature = sides.T @ (sides * (p * (1 - p))[:, None]) + prior * np.eye(len(names))
        step = np.linalg.solve(curvature, sides.T @ (scores - p) - prior * strengths)
        strengths += step / max(1, np.abs(step).max())
        if np.abs(step).max() < 1e-9:
            break

    # Votes say nothing of the mean of all ratings, so its doubt is left out.
    centring = np.eye(len(names)) - 1 / len(names)
    reach = Z_95 * POINTS * np.sqrt(np.diag(centring @ np.linalg.inv(curvature) @ centring))
    ratings, entries = CENTRE + POINTS * strengths, {}
    for i in np.argsort(-ratings, kind="stable"):
        own = np.where(sides[:, i] > 0, scores, 1 - scores)[sides[:, i] != 0]
        interval = float(ratings[i] - reach[i]), float(ratings[i] + reach[i])
        rank = 1 + int((ratings - reach > interval[1]).sum())
        entries[names[i]] = Rating(float(ratings[i]), interval, rank, *(int((own == s).sum()) for s in (1, 0.5, 0)))
    return Ratings(entries, {name: colours.get(name, 0) for name in entries}, len(votes))
