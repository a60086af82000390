"""What is behind one figure of a scorecard: its passages token by token, or the replies and answers that changed."""

from collections.abc import Callable

import ipywidgets as widgets

from qworkbench.core.display import Table
from qworkbench.measures.scorecard.behaviour import CHECKS
from qworkbench.measures.scorecard.page import ALL
from qworkbench.measures.scorecard.passages import Passage
from qworkbench.measures.scorecard.result import Scorecard
from qworkbench.measures.scorecard.row import Row
from qworkbench.study import Study
from qworkbench.widgets import markup
from qworkbench.widgets.anchor import Anchor
from qworkbench.widgets.controls import card, field, row, show, styled
from qworkbench.widgets.panel import Call, InnerPanel
from qworkbench.widgets.views.token_text import TokenText

MOST_PASSAGES, MOST_ANSWERS = 20, 20


class EvidencePanel(InnerPanel):
    """A passage opens in the study's token view, so Diagnose goes on from it."""

    _title = ""
    _lead = ""

    def __init__(self, study: Study, show_python: Callable[[str], None]) -> None:
        super().__init__(study, show_python)
        self._row: Row | None = None
        self._name = ""
        self._kind: str | None = None
        self._passages: tuple[Passage, ...] = ()
        self._menu = field(widgets.Dropdown, "Passage", "The most damaged come first", self._guarded(self._read))
        self._about, self._top = widgets.HTML(), Anchor()
        self._changed = styled(widgets.HTML(), "evidence")
        self._tokens = TokenText(self._guarded(self._pick_token))
        heading = row(styled(self._about, "grow"), styled(self._menu, "wide"))
        self._lay_out(card(heading, self._status, self._tokens, self._changed, self._top))

    @property
    def is_open(self) -> bool:
        return self._row is not None

    def look_at(self, scorecard: Scorecard, name: str, key: str) -> None:
        """`key` is that of a cell: a kind of text, a check on replies, or a task's place."""
        self._row, self._name, self._passages = scorecard[name], name, ()
        self._show_python("card")
        self._kind = None if key == ALL else key
        if key in CHECKS:
            lost = [(each.prompt, each.original_reply, each.reply) for each in self._row.checks[key].lost]
            self._list(f"Where the original passes “{CHECKS[key]}”, and this does not", lost)
        elif key.isdecimal():
            task = self._row.tasks[int(key)]
            changed = [(each.question, each.original, each.variant) for each in task.changed]
            self._list(f"Answers that changed in {task.task}", changed)
        else:
            self._passages = scorecard.passages(name, self._kind)[:MOST_PASSAGES]
            self._say("The redder a token, the further from the original. Diagnose traces one that you click.")
        with self._quietly():
            self._menu.options = [(f"{p.mean_kl:#.2g} · {p.label[:60]}", i) for i, p in enumerate(self._passages)]
            self._menu.value = 0 if self._passages else None
        self._guarded(self._read)()
        self._top.reveal()

    def keep_to(self, scorecard: Scorecard | None) -> None:
        """Close, unless its figure is still on show."""
        if self._row and not (scorecard and scorecard.get(self._name) is self._row):
            self._row = None
            self._redraw()

    def _pick_token(self, place: int) -> None:
        self._study.select(token=place)

    def _say(self, words: str) -> None:
        self._about.value = markup.model_name(self._name, self._study.colours[self._name]) + markup.hint(words)

    def _list(self, title: str, rows: list[tuple[str, str, str]]) -> None:
        self._say(
            f"{title}: {len(rows) or 'none'}." + f" These are the first {MOST_ANSWERS}." * (len(rows) > MOST_ANSWERS)
        )
        self._changed.value = markup.table(Table(("prompt", "original", self._name), rows[:MOST_ANSWERS]), {}) * bool(
            rows
        )

    def _read(self) -> None:
        if self._passages:
            passage = f"card.passages({self._name!r}, {self._kind!r})[{self._menu.value}]"
            self._show_python(f"passage = {passage}", f"study.tokens(passage, {self._name!r})")
            self._submit("Reading", Call("tokens", (self._passages[self._menu.value], self._name)))

    def _refresh(self) -> None:
        show(self, self.is_open)
        show(self._menu, self._passages)
        show(self._changed, not self._passages)
        passage, damage = self._passages[self._menu.value] if self._passages else None, self._latest("tokens")
        wanted = passage and (self._name, tuple(passage.ids.tolist()), passage.first)
        fits = damage is not None and (damage.variant, damage.ids, damage.first) == wanted
        self._tokens.draw(damage if fits else None, self._study.selection.token)
