"""Which tokens of a text a variant gets wrong, and which of its layers are to blame for one."""

import html
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from qworkbench.core.csv_files import Records
from qworkbench.core.display import ORIGINAL, OfVariant, Table
from qworkbench.core.errors import TextError, whole_number
from qworkbench.core.progress import OnProgress, Progress
from qworkbench.core.record import stored
from qworkbench.data.chats import bos_ids, has_template, templated_ids
from qworkbench.data.conversations import Replies, Reply
from qworkbench.data.evaluation import Window
from qworkbench.data.images import images_in
from qworkbench.data.pieces import Pieces
from qworkbench.data.tokens import check_ids, encode, fingerprint
from qworkbench.hardware.devices import explaining_memory_errors
from qworkbench.inference.prompts import as_chat, prompt_ids
from qworkbench.measures.common.measure import BAR, MEASURES, measure
from qworkbench.measures.common.predictions import log_probabilities
from qworkbench.measures.common.routing import expert_tokens
from qworkbench.measures.common.swapping import Judge, run_trials, token_kl
from qworkbench.measures.plots.block_map import add_map, colour_axis, map_height
from qworkbench.measures.plots.theme import ACCENT, DIVERGING, Figure, Sheet, colour, go, label
from qworkbench.measures.scorecard.passages import Passage
from qworkbench.measures.sensitivity import swappable
from qworkbench.models.finite import non_finite_error
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.structure.catcher import BlockInputCatcher

if TYPE_CHECKING:
    from qworkbench.study import Study
    from qworkbench.study.variant import Variant


Guess = tuple[str, float]  # a token, and its probability
LISTED = 8
FAINTEST_PEAK = 0.05  # a text with no token worse than this is not shaded as if it had one
GUESSES = 5
LONGEST = 2048  # each token brings ten guesses to the page
LONGEST_WITH_CONTEXT = 16384  # for a part of a long text, whose earlier tokens bring none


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
        """Over the scored tokens."""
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

    def to_html(self) -> str:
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

    @property
    def protocol(self) -> str:
        """What results must share to be compared: the tokens, and the first that is scored."""
        return f"{len(self.ids):,} tokens (hash {fingerprint([self.ids])[:8]}), scored from {self.first}"

    def figure(self) -> Figure:
        sheet, places = Sheet([170]), list(range(self.first, len(self.ids)))
        pieces, named = [label(visible(self.pieces[i])) for i in places], set(self.worst[:3])
        bars = go.Bar(
            x=places,
            y=self.kl[self.first :],
            text=[piece if i in named else "" for i, piece in zip(places, pieces, strict=True)],
            textposition="outside",
            constraintext="none",
            cliponaxis=False,
            hovertext=pieces,
            marker={"color": colour(self.colour)},
            hovertemplate="%{hovertext}: %{y:.3f}<extra></extra>",
        )
        sheet.chart(f"<b>{label(self.variant)}</b>: KL at each token", [bars], x={"title": "place in the text"})
        return sheet.figure()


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
        """The share of the token's KL that restoring this layer removes."""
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

    @property
    def ids(self) -> tuple[int, ...]:
        """The tokens of the text."""
        return self.damage.ids

    @property
    def protocol(self) -> str:
        """What results must share to be compared: the token and its text."""
        return f"token {self.token} of {self.damage.protocol}"

    def figure(self, *, layer: str | None = None) -> Figure:
        sheet = Sheet([map_height(self.blocks)])
        shares = {name: self.share(name) for name in self.repairs}
        hovers = {name: f"restoring it {'removes' if s >= 0 else 'adds'} {abs(s):.0%}" for name, s in shares.items()}
        token = label(visible(self.damage.pieces[self.token]))
        title = f"<b>“{token}”</b>: the share of its KL that restoring a layer removes"
        add_map(sheet, title, self.blocks, shares, hovers, variant=self.variant, selected=layer, outline=ACCENT)
        reach = max(*shares.values(), 0.01)
        scale = colour_axis(sheet, 1, tickformat=".0%") | {"colorscale": DIVERGING, "cmin": -reach, "cmax": reach}
        return sheet.figure(coloraxis=scale, bottom=26)


@measure("Damaged tokens", order=10, exact=True)
def tokens(
    study: "Study", text: Any, variant: "Variant | str | None" = None, *, first: int | None = None
) -> TokenDamage:
    """The KL at each token of a string, a list of messages, an answer that `chat` gave, or a scorecard's passage.

    first: with this, `text` is a list of token ids, and those before this place are only context.
    """
    name = study.variant_name(variant)
    if first is not None:
        if not (isinstance(text, list | tuple) and all(type(each) is int for each in text)):
            raise TextError("first goes with a list of token ids.", "Leave it out, or give such a list.")
        text = Window(text, whole_number("first", first, 1))
    with explaining_memory_errors("Give a shorter text."):
        damage = token_damage(study.original, study.variants[name].model, text, name, study.colours[name])
    same_text = getattr(study.results.latest("tokens"), "ids", None) == damage.ids
    study.chosen_selection = replace(
        study.chosen_selection, variant=name, token=study.selection.token if same_text else None
    )
    return damage


@measure("Layers behind a token", order=11, follows="tokens", exact=True, reused=True)
def blame(study: "Study", token: int | None = None, *, progress: OnProgress = BAR) -> Blame:
    """Rank layers by how much restoring each repairs a token of the last `tokens` call, by default its worst.

    That token and the first of those layers become the selection.
    """
    damage, chosen = study.results.latest("tokens"), study.selection.token
    place = next(each for each in (token, chosen, damage.worst[0]) if each is not None)
    place = whole_number("token", place, damage.first, len(damage.ids) - 1)
    earlier = {(old.ids, old.token): old for _, old in study.earlier("blame", [damage.variant])}
    found = replace(earlier.get((damage.ids, place)) or _restore_each(study, damage, place, progress), damage=damage)
    study.keep(MEASURES["blame"], found)  # before the views hear of the selection, or they would ask for it again
    study.select(
        layer=found.ranking[0], token=place if study.selection.token == chosen else None
    )  # a click may have won
    return found


def read_text(text: Any, loaded: LoadedModel) -> tuple[list[int], int]:
    """Its tokens, and the first that is scored: a chat answer's own first, or else the text's second, BOS counted."""
    text = text[ORIGINAL] if isinstance(text, Replies) else text
    if isinstance(text, TokenDamage | Passage):
        ids, first = [*map(int, text.ids)], text.first
    elif isinstance(text, Window):
        ids, first = [*text.ids], text.first_scored
    elif isinstance(text, Reply):
        if images_in(text.messages):
            raise TextError("Tokens are not traced in a reply about an image.", "Use study.perplexity(images=...).")
        ids, first = [*text.prompt_ids, *text.token_ids], len(text.prompt_ids)
    elif isinstance(text, str):
        bos, ids = bos_ids(loaded.tokenizer), encode(loaded, text)
        ids, first = ids if ids[: len(bos)] == bos else [*bos, *ids], max(1, len(bos))
    elif has_template(loaded.tokenizer):
        ids, first = templated_ids(loaded.tokenizer, as_chat(text), to_answer=False), 1
    else:
        ids, first = prompt_ids(loaded.tokenizer, as_chat(text)), 1
    if len(ids) <= first:
        raise TextError("There is no token to predict.", "Give a text of two tokens or more.")
    scored_part = isinstance(text, TokenDamage | Passage | Window) and len(ids) - first <= LONGEST
    if len(ids) > (most := loaded.window_length(LONGEST_WITH_CONTEXT if scored_part else LONGEST)):
        raise TextError(
            f"The text has {len(ids):,} tokens, and this view shows at most {most:,}.", "Give a part of it."
        )
    check_ids(loaded, [ids], "the text")
    return ids, first


@torch.no_grad()
def token_damage(original: LoadedModel, variant: PreTrainedModel, text: Any, name: str, colour: int) -> TokenDamage:
    ids, first = read_text(text, original)
    given, catchers = torch.tensor([ids]), (BlockInputCatcher(original.model), BlockInputCatcher(variant))
    # The stream at one position predicts the token at the next.
    predictions = (log_probabilities(catcher, catcher.final_stream(given)[0, first - 1 : -1]) for catcher in catchers)
    kl: list[float] = [0.0] * first
    guesses: tuple[list[tuple[Guess, ...]], ...] = ([()] * first, [()] * first)
    for pair in zip(*predictions, strict=True):
        for whose, catcher, log_odds, own in zip((ORIGINAL, name), catchers, pair, guesses, strict=True):
            if log_odds.isnan().any():
                raise non_finite_error(whose, catcher.model, given, original.model)
            own += _likeliest(original, log_odds)
        kl += token_kl(*pair).tolist()
    whole = Pieces(original.tokenizer, special=True)
    pieces = tuple(whole.add(token, last=count == len(ids)) for count, token in enumerate(ids, 1))
    return TokenDamage(name, colour, tuple(ids), pieces, first, np.array(kl), *map(tuple, guesses))


def _likeliest(loaded: LoadedModel, log_odds: Tensor) -> list[tuple[Guess, ...]]:
    top, tokens = log_odds.topk(min(GUESSES, log_odds.shape[-1]))
    return [
        tuple((loaded.tokenizer.decode([token]), odds) for token, odds in zip(*row, strict=True))
        for row in zip(tokens.tolist(), top.exp().tolist(), strict=True)
    ]


def _restore_each(study: "Study", damage: TokenDamage, token: int, report: OnProgress) -> Blame:
    """Restore each layer in turn, and see what is left of the token's KL. Only the text before it is run.

    Of the experts, only those are tried that the variant uses to predict this token.
    """
    original, variant, structure = study.model, study.variants[damage.variant].loaded, study.structure
    name, bases = damage.variant, swappable(variant, damage.variant, structure)
    before, now = (expert_tokens(variant.model, structure, [damage.ids[:end]]) for end in (token - 1, token))
    layers = [layer for layer in structure.viewed_layers if layer not in now or now[layer] > before[layer]]
    report(Progress("Restoring layers", 0, len(layers), "layers"))
    judge = Judge(original, [damage.ids[:token]], slice(-1, None))
    trials = [{layer: bases.in_variant_terms(layer, original)} for layer in layers]
    found = run_trials(name, variant.model, structure, judge, [{}, *trials])
    kl, repairs = next(found), {}
    for done, (layer, left) in enumerate(zip(layers, found, strict=True), 1):
        repairs[layer] = kl - left
        report(Progress("Restoring layers", done, len(layers), "layers"))
    return Blame(name, damage.colour, damage, token, structure.layout, kl, repairs)
