"""Blind votes and the ratings that follow from them; and where answers part, with no votes needed."""

from dataclasses import dataclass
from statistics import median

from qworkbench.core.csv_files import Records
from qworkbench.core.display import ByVariant, Plotted, Shown, Table
from qworkbench.core.record import stored
from qworkbench.data.conversations import Message

CHOICES = ("a", "b", "tie", "both bad")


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


@stored("Partings")
@dataclass(frozen=True, repr=False, eq=False)
class Partings(Plotted, ByVariant[tuple[int | None, ...]]):
    """For each variant and prompt, how many tokens its answer shares with the original's; None if all of them."""

    prompts: tuple[str, ...]
    max_new_tokens: int
    notices: tuple[str, ...] = ()

    def table(self) -> Table:
        rows = []
        for name, places in self.items():
            parted = [place for place in places if place is not None]
            rows.append((name, f"{len(parted)} of {len(places)}", f"{median(parted):g} tokens" if parted else ""))
        note = f"Likeliest answers of up to {self.max_new_tokens} tokens, beside the original's."
        return Table(("model", "answers that part", "median start in common"), rows, [note, *self.notices])

    def records(self) -> Records:
        rows = [(name, *pair) for name, places in self.items() for pair in zip(self.prompts, places, strict=True)]
        return [("model", "prompt", "tokens_in_common"), *rows]
