"""The loop: see a token go wrong, find the layers behind it, widen them, and measure again."""

import ipywidgets as widgets

from qworkbench.core.display import ORIGINAL
from qworkbench.core.errors import QWorkbenchError
from qworkbench.data.chats import bos_ids
from qworkbench.measures.repair import Repair
from qworkbench.measures.tokens import Blame, TokenDamage, read_text, visible
from qworkbench.study import Study
from qworkbench.widgets import markup
from qworkbench.widgets.board import Board
from qworkbench.widgets.controls import card, field, row, set_style, show, styled
from qworkbench.widgets.panel import Call
from qworkbench.widgets.views.token_text import TokenText
from qworkbench.widgets.views.view import NO_VARIANT, View

EXAMPLE = (
    "The Danube rises in the Black Forest in Germany and flows through Vienna, Bratislava, Budapest and Belgrade "
    "before it reaches the Black Sea."
)
NAMED_LAYERS = 5


class TokensPanel(View):
    """Shades a text by KL. A click on a token ranks the layers behind it, and one more widens the worst of them."""

    _step = "Tokens"
    _measures = ("tokens", "blame", "repair")
    _title = "Trace a token"
    _lead = "The redder a token, the further the variant's prediction of it is from the original's. Click one."

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self._boxed: tuple[str, tuple[int, ...]] | None = None  # the last result's text, and its ids
        self._text = field(
            widgets.Textarea, "Text", "Any text, for both models to read", self._redraw, value=EXAMPLE, rows=2
        )
        self._read = self._button("Read this text", "Compare the predictions at each token", self._read_text, "main")
        self._answer = self._button(
            "Read the last chat answer", "The original's, from the Chat step", self._read_answer, "chip"
        )
        self._notes = widgets.HTML()
        self._passage = TokenText(self._guarded(self._pick_token))
        self._blame = Board("", self._guarded(self._pick_layer), _ranking, _culprit)
        self._count = field(widgets.BoundedIntText, "Layers", "How many of the worst to widen", value=3, min=1, max=999)
        self._bits = field(widgets.BoundedIntText, "To bits", "Their new width", value=8, min=3, max=8)
        self._widen = self._button(
            "Widen them and measure", "Make a new variant by the same recipe", self._repair, "primary"
        )
        self._cause = card(self._blame, row(self._count, self._bits, self._widen))
        self._outcome = Board("", describe=_outcome)
        self._lay_out(
            row(styled(self._text, "grow"), self._menu("variant"), self._read),
            self._status,
            self._notes,
            self._passage,
            self._cause,
            self._outcome,
            row(self._answer),
        )

    def _take_up(self) -> None:
        """The box holds the text of the study's last result, wherever that was made."""
        damage = self._latest("tokens")
        if not damage and self._boxed:  # it was forgotten, as with its chat
            with self._quietly():
                self._text.value = EXAMPLE if self._text.value == self._boxed[0] else self._text.value
            self._boxed = None
        if damage and not (self._boxed and self._boxed[1] == damage.ids and self._boxed[0] == self._text.value):
            bos = self._study.tokenizer.decode(bos_ids(self._study.tokenizer))  # reading the text adds it again
            text = "".join(damage.pieces).removeprefix(bos)
            if self._reads_as(self._text.value, damage):
                text = self._text.value
            self._boxed = text, damage.ids
            with self._quietly():
                self._text.value = text

    def _reads_as(self, text: str, damage: TokenDamage) -> bool:
        try:
            return read_text(text, self._study.original) == ([*damage.ids], damage.first)
        except QWorkbenchError:
            return False

    @property
    def _damage(self) -> TokenDamage | None:
        """The last result, if it is of the text in the box."""
        damage = self._latest("tokens")
        return damage if damage and self._boxed == (self._text.value, damage.ids) else None

    def _read_text(self) -> None:
        self._submit("Reading", Call("tokens", (self._damage or self._text.value, self._study.selection.variant)))

    def _read_answer(self) -> None:
        self._submit("Reading", Call("tokens", (self._latest("chat")[ORIGINAL], self._study.selection.variant)))

    def _pick_token(self, place: int) -> None:
        self._asked = None  # it may have been asked for before, and stopped
        self._study.select(token=place)

    def _wanted(self) -> Call | None:
        """The selection drives this view: another variant reads the text again, and a token is traced."""
        damage, chosen = self._damage, self._study.selection
        if damage is None:
            return None
        if damage.variant != chosen.variant:
            return Call("tokens", (damage, chosen.variant))
        return None if chosen.token is None or self._selected_blame() else Call("blame", (chosen.token,))

    def _selected_blame(self) -> Blame | None:
        """The last blame, if it is for the token that is now selected."""
        damage, blame, chosen = self._damage, self._latest("blame"), self._study.selection
        wanted = damage and (chosen.variant, damage.ids, chosen.token)
        return blame if blame and (blame.variant, blame.damage.ids, blame.token) == wanted else None

    def _hear(self, change: str) -> None:
        if change == "tokens":
            self._asked = None  # the same place in another text is another question
            self._take_up()

    def _repair(self) -> None:
        self._submit("Repairing", Call("repair", (self._count.value,), {"bits": self._bits.value}))

    def _repair_of(self, blame: Blame | None) -> Repair | None:
        """A repair keeps the KL of its token and of its text, and those say which they were."""
        if blame is None:
            return None
        wanted = blame.variant, float(blame.damage.kl[blame.token]), blame.damage.mean_kl
        repairs = self._study.results.tables("repair")
        return next((each for each in repairs if (each.before, each.token_kl[0], each.text_kl[0]) == wanted), None)

    def _draw(self) -> None:
        damage, blame, variant = self._damage, self._selected_blame(), self._study.selection.variant
        damage, repair = damage if damage and damage.variant == variant else None, self._repair_of(blame)
        self._read.disabled = self._widen.disabled = self._busy or not variant
        self._answer.disabled = self._read.disabled or self._latest("chat") is None
        set_style(self._read, "primary", damage is None)
        invitation = markup.empty("Read a text to see where it goes wrong." if variant else "Make a variant first.")
        self._notes.value = _answer(damage) if damage else invitation
        self._passage.draw(damage, self._study.selection.token)
        self._blame.draw(blame, layer=self._study.selection.layer)
        show(self._cause, blame)
        self._outcome.draw(repair)

        reading = Call("tokens", (self._text.value, variant))
        if damage and not self._reads_as(self._text.value, damage):  # a reply or a passage, which has a context
            reading = Call("tokens", ([*damage.ids], variant), {"first": damage.first})
        calls = [reading, *([Call("blame", (blame.token,))] if blame else [])]
        calls += [Call("repair", ([*repair.layers],), {"bits": repair.bits})] if repair else []
        if variant:
            self._show_calls(*calls)
        else:
            self._show_python(NO_VARIANT)


def _answer(damage: TokenDamage) -> str:
    place = damage.worst[0]
    (ours, odds), (theirs, their_odds) = damage.expected[place][0], damage.found[place][0]
    expects = f"expects “{visible(theirs)}” ({their_odds:.0%}), and the original “{visible(ours)}” ({odds:.0%})"
    return markup.answer(
        f"{damage.variant} is furthest off at “{visible(damage.pieces[place])}”.", f"There it {expects}."
    )


def _culprit(blame: Blame) -> str:
    first = blame.ranking[0]
    return markup.answer(f"Restoring {first} alone removes {blame.share(first):.0%} of this token's KL.")


def _ranking(blame: Blame) -> str:
    worst = "".join(markup.badge(f"{name} {blame.share(name):.0%}") for name in blame.ranking[:NAMED_LAYERS])
    return worst + markup.hint("The layer that is outlined is selected, so Microscope shows why it suffers.")


def _outcome(repair: Repair) -> str:
    done = f"{repair.variant} is {repair.before} with these at {repair.bits} bits: {', '.join(repair.layers)}."
    guide = "They were chosen for one token, so judge the new variant by its held-out KL."
    return markup.notices([done], "good") + markup.hint(guide) + markup.notices(repair.notices)
