"""The loop: see a token go wrong, find the layers behind it, widen them, and measure again."""

import ipywidgets as widgets

from qworkbench.core.display import ORIGINAL
from qworkbench.data.chats import bos_ids
from qworkbench.data.conversations import Reply
from qworkbench.measures.repair import Repair
from qworkbench.measures.tokens import Blame, TokenDamage
from qworkbench.study import Study
from qworkbench.widgets import markup
from qworkbench.widgets.controls import card, field, row, set_style, show
from qworkbench.widgets.figure import Board
from qworkbench.widgets.panel import Call
from qworkbench.widgets.views.token_text import TokenText
from qworkbench.widgets.views.view import View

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
        kept = self._latest("tokens")  # if the study has one, the box and the Python should be about its text
        bos = study.tokenizer.decode(bos_ids(study.tokenizer))  # reading the text adds it again
        text = "".join(kept.pieces).removeprefix(bos) if kept else EXAMPLE
        self._text = field(widgets.Textarea, "Text", "Any text, for both models to read", value=text, rows=2)
        self._read = self._button("Read this text", "Compare the predictions at each token", self._read_text)
        self._answer = self._button(
            "Read the last chat answer", "The original's, from the Chat step", self._read_answer
        )
        self._notes = widgets.HTML()
        self._passage = TokenText(self._guarded(self._pick_token))
        self._blame = Board("", self._guarded(self._pick_layer), _ranking)
        self._count = field(widgets.BoundedIntText, "Layers", "How many of the worst to widen", value=3, min=1, max=999)
        self._bits = field(widgets.BoundedIntText, "To bits", "Their new width", value=8, min=3, max=8)
        self._widen = self._button(
            "Widen them and measure", "Make a new variant by the same recipe", self._repair, "primary"
        )
        self._cause = card(self._blame, row(self._count, self._bits, self._widen))
        self._outcome = Board("", describe=_outcome)
        self._show_calls(Call("tokens", (text,)))
        self._lay_out(
            self._text,
            row(self._menu("variant"), self._read, self._answer),
            self._notes,
            self._passage,
            self._status,
            self._cause,
            self._outcome,
        )

    def _read_text(self) -> None:
        self._ask("Reading", Call("tokens", (self._text.value, self._study.selection.variant)))

    def _read_answer(self) -> None:
        self._ask("Reading", Call("tokens", (self._latest("chat")[ORIGINAL], self._study.selection.variant)))

    def _pick_token(self, place: int) -> None:
        self._asked = None  # it may have been asked for before, and stopped
        self._study.select(token=place)

    def _wanted(self) -> Call | None:
        """The selection drives this view: another variant reads the text again, and a token is traced."""
        damage, chosen = self._latest("tokens"), self._study.selection
        if damage is None:
            return None
        if damage.variant != chosen.variant:
            return Call("tokens", (damage, chosen.variant))
        return None if chosen.token is None or self._selected_blame() else Call("blame", (chosen.token,))

    def _selected_blame(self) -> Blame | None:
        """The last blame, if it is for the token that is now selected."""
        damage, blame = self._latest("tokens"), self._latest("blame")
        wanted = damage and (damage.variant, damage.ids, self._study.selection.token)
        return blame if blame and (blame.variant, blame.damage.ids, blame.token) == wanted else None

    def _hear(self, change: str) -> None:
        if change == "tokens":
            self._asked = None  # the same place in another text is another question

    def _show_calls(self, *calls: Call) -> None:
        text, *rest = calls[0].arguments or (None,)
        if isinstance(text, TokenDamage | Reply):
            name = "damage" if isinstance(text, TokenDamage) else "replies['original']"
            self._show_python(f"damage = study.tokens({name}, {rest[0]!r})", "damage.plot()")
        elif calls[0].method == "tokens":
            self._show_python(f"damage = {calls[0]}", "damage.plot()")
        else:
            super()._show_calls(*calls)

    def _repair(self) -> None:
        self._ask("Repairing", Call("repair", (self._count.value,), {"bits": self._bits.value}))

    def _draw(self) -> None:
        damage, blame, variants = self._latest("tokens"), self._selected_blame(), self._study.variants
        self._read.disabled = self._widen.disabled = self._busy or not variants
        self._answer.disabled = self._read.disabled or self._latest("chat") is None
        set_style(self._read, "primary", damage is None)
        invitation = (
            "Read a text to see where it goes wrong." if variants else "Make a variant in the Quantize step first."
        )
        self._notes.value = markup.empty(invitation)
        show(self._notes, damage is None)
        self._passage.draw(damage, self._study.selection.token)
        self._blame.draw(blame, layer=self._study.selection.layer)
        show(self._cause, blame)
        self._outcome.draw(self._latest("repair"))


def _ranking(blame: Blame) -> str:
    worst = "".join(markup.badge(f"{name} {blame.share(name):.0%}") for name in blame.ranking[:NAMED_LAYERS])
    return worst + markup.hint("The layer that is outlined is selected, so Microscope shows why it suffers.")


def _outcome(repair: Repair) -> str:
    done = f"{repair.variant} is {repair.before} with these at {repair.bits} bits: {', '.join(repair.layers)}."
    guide = "They were chosen for one token, so judge the new variant by its held-out KL."
    return markup.notices([done], "good") + markup.hint(guide) + markup.notices(repair.notices)
