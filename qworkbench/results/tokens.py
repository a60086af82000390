"""From a damaged token, to the layers behind it, to a variant that mends it."""

import html
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from qworkbench.core.csv_files import Records
from qworkbench.core.display import OfVariant, Table, size
from qworkbench.core.record import stored

Guess = tuple[str, float]  # a token, and its probability
LISTED = 8
FAINTEST_PEAK = 0.05  # a text with no token worse than this is not shaded as if it had one


def visible(piece: str) -> str:
    """A token by itself, with its spaces and line ends showing."""
    return piece.replace("\n", "↵").replace("\t", "→").replace(" ", "␣") or "◌"


@stored("TokenDamage")
@dataclass(frozen=True, repr=False, eq=False)
class TokenDamage(OfVariant):
    """Everything has one entry for each token of the text. Those before `first` are context, and are not scored.

    kl: from the original's prediction of this token to the variant's.
    expected, found: the five likeliest tokens here, for the original and for the variant.
    """

    ids: tuple[int, ...]
    pieces: tuple[str, ...]
    first: int
    kl: np.ndarray
    expected: tuple[tuple[Guess, ...], ...]
    found: tuple[tuple[Guess, ...], ...]

    @property
    def mean_kl(self) -> float:
        return float(self.kl[self.first :].mean())

    @property
    def worst(self) -> tuple[int, ...]:
        """The scored tokens' places, the most damaged first."""
        return tuple((self.first + np.argsort(-self.kl[self.first :], kind="stable")).tolist())

    @property
    def shades(self) -> np.ndarray:
        """From 0 to 1. The root keeps one terrible token from washing out the rest."""
        return np.sqrt(self.kl / max(self.kl.max(), FAINTEST_PEAK))

    def table(self) -> Table:
        def best(guesses: tuple[Guess, ...]) -> str:
            return f"{visible(guesses[0][0])} ({guesses[0][1]:.0%})"

        rows = [
            (str(i), visible(self.pieces[i]), f"{self.kl[i]:.3f}", best(self.expected[i]), best(self.found[i]))
            for i in self.worst[:LISTED]
        ]
        note = f"The worst of {len(self.worst):,} tokens, whose mean KL is {self.mean_kl:.4f}."
        return Table(("place", "token", "KL", "the original expects", f"{self.variant} expects"), rows, [note])

    def _repr_html_(self) -> str:
        def span(i: int) -> str:
            lists = (", ".join(f"{visible(t)} {p:.0%}" for t, p in own[i]) for own in (self.expected, self.found))
            tip = "KL {:.3f}\noriginal: {}\nvariant: {}".format(self.kl[i], *lists) if i >= self.first else "context"
            shade = f"background:rgba(229,72,77,{0.75 * shades[i]:.2f})"
            return f'<span style="{shade}" title="{html.escape(tip)}">{html.escape(self.pieces[i])}</span>'

        shades = self.shades
        return f'<p style="white-space:pre-wrap">{"".join(map(span, range(len(self.ids))))}</p>{self.table().html()}'

    def records(self) -> Records:
        rows = [
            (i, self.pieces[i], float(self.kl[i]), *self.expected[i][0], *self.found[i][0])
            for i in range(self.first, len(self.ids))
        ]
        return [("place", "token", "kl", "original_best", "original_odds", "variant_best", "variant_odds"), *rows]


@stored("Blame")
@dataclass(frozen=True, repr=False, eq=False)
class Blame(OfVariant):
    """For the token at place `token` of `damage`, whose KL is `kl`: how much of that restoring each layer removes.

    A repair is negative where a layer's error had been cancelling that of others.
    """

    damage: TokenDamage
    token: int
    blocks: tuple[Mapping[str, str], ...]
    kl: float
    repairs: Mapping[str, float]

    @property
    def ranking(self) -> tuple[str, ...]:
        """Every layer, the one that repairs most first."""
        return tuple(sorted(self.repairs, key=self.repairs.__getitem__, reverse=True))

    def share(self, layer: str) -> float:
        return self.repairs[layer] / self.kl if self.kl else 0.0

    def renamed(self, old: str, new: str | None) -> Self | None:
        damage = self.damage.renamed(old, new)
        return None if damage is None else replace(self, variant=damage.variant, damage=damage)

    def table(self) -> Table:
        rows = [(n, f"{self.share(n):.0%}", f"{self.kl - self.repairs[n]:.3f}") for n in self.ranking[:LISTED]]
        token = visible(self.damage.pieces[self.token])
        note = f"Restoring one layer of {self.variant} at a time, for {token} at place {self.token}: KL {self.kl:.3f}."
        return Table(("layer", "repairs", "KL left"), rows, [note])

    def records(self) -> Records:
        return [("layer", "kl_removed"), *((name, self.repairs[name]) for name in self.ranking)]


@stored("Repair")
@dataclass(frozen=True, repr=False, eq=False)
class Repair(OfVariant):
    """`variant` was made from the recipe of `before`, with `layers` at `bits`. Each pair is (before, after).

    The layers were chosen for one token, so only `held_out_kl` is a fair measure of the new variant.
    """

    before: str
    layers: tuple[str, ...]
    bits: int
    token_kl: tuple[float, float]
    text_kl: tuple[float, float]
    held_out_kl: tuple[float, float]
    bytes: tuple[int, int]
    notices: tuple[str, ...] = ()

    def renamed(self, old: str, new: str | None) -> Self | None:
        return replace(self, before=new) if old == self.before and new else super().renamed(old, new)

    def table(self) -> Table:
        pairs = {"KL of the token": self.token_kl, "KL of its text": self.text_kl, "held-out KL": self.held_out_kl}
        rows = [(what, f"{old:.4f}", f"{new:.4f}") for what, (old, new) in pairs.items()]
        note = f"At {self.bits} bits: {', '.join(self.layers)}."
        return Table(("", self.before, self.variant), [*rows, ("size", *map(size, self.bytes))], [note, *self.notices])
