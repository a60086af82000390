"""Step 4: can I trust it? A verdict on each variant, its figures, and the evidence behind each of them."""

from typing import Any

import ipywidgets as widgets

from qworkbench.measures.scorecard.result import Scorecard
from qworkbench.study import Study
from qworkbench.widgets import markup
from qworkbench.widgets.controls import field, row, show
from qworkbench.widgets.evidence import EvidencePanel
from qworkbench.widgets.figure import Board
from qworkbench.widgets.panel import Call, StudyPanel
from qworkbench.widgets.picker import VariantPicker
from qworkbench.widgets.scorecard_table import ScorecardTable
from qworkbench.widgets.text_source import TextSource
from qworkbench.widgets.worker import Task

DEPTHS = {"Brief": {"brief": True}, "Quick": {}, "Thorough": {"thorough": True}}
_GUIDE = (
    "KL is how far a variant's predictions are from the original's, and 0 is no difference. One token in a hundred is "
    "over “worst 1%”. Top-1 agreement is how often both would choose the same token. Perplexity is on prose."
)


class ScorecardPanel(StudyPanel):
    """Scores variants on every kind of text and on behaviour. A click on a figure opens its evidence."""

    _step = "Scorecard"
    _measures = ("scorecard", "tasks")  # it shows the tasks that a cell has added to a scorecard
    _title = "Can I trust it?"
    _lead = "Each variant against the original. Click any figure to read what is behind it."

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        changed = self._guarded(self._show_call)
        self._picker = VariantPicker("Score this variant against the original", changed)
        self._source = TextSource(changed, for_calibration=False, optional=True)
        tip = "Brief leaves out long context, JSON and tools. Thorough goes on until its intervals are narrow."
        self._depth = field(widgets.ToggleButtons, "Depth", tip, changed, options=[*DEPTHS], value="Quick")
        self._go = self._button("Score", "Measure, and give a verdict", self._start, "primary", "right")
        self._table = ScorecardTable(self._guarded(self._open))
        self._evidence = EvidencePanel(study, self._show_python)
        self._board = Board("", describe=self._describe)
        self._show_call()
        self._lay_out(
            row(self._depth, self._source.menu, self._picker, self._go),
            self._source.details,
            self._status,
            self._table,
            self._evidence,
            self._board,
        )

    @classmethod
    def _has_result(cls, study: Study) -> bool:
        return study.results.latest("scorecard") is not None

    def _call(self, names: list[str], text: Any) -> Call:
        return Call("scorecard", tuple(names), {**DEPTHS[self._depth.value], "text": text})

    def _show_call(self) -> None:
        names = self._picker.chosen if self._picker.to_write(self._study) else []
        self._show_python(f"card = {self._call(names, self._source.as_python())}", "card.plot()")

    def _start(self) -> None:
        self._show_call()
        self._submit("Scoring", self._call(self._picker.chosen, self._source.read()))

    def _open(self, card: Scorecard, name: str, key: str) -> None:
        self._evidence.look_at(card, name, key)

    def _on_progress(self, task: Task) -> None:
        if task.progress and task.progress.partial:
            self._draw(task.progress.partial)

    def _refresh(self) -> None:
        self._source.refresh()
        self._picker.refresh(self._study)
        self._go.disabled = self._busy or not self._picker.chosen
        has_variants = bool(self._study.variants)
        self._board.invitation = (
            "Press Score for a verdict." if has_variants else "Make a variant in the Quantize step."
        )
        if not self._busy:
            self._draw(self._latest("scorecard"))

    def _draw(self, card: Scorecard | None) -> None:
        self._table.draw(card, running=self._busy)
        self._evidence.keep_to(card)
        if not self._evidence.is_open:
            self._table.selected = ""
            self._show_call()
        self._board.draw(None if self._busy else card)
        show(self._board, not self._busy)

    def _describe(self, card: Scorecard) -> str:
        return markup.hint(f"{_GUIDE} {card.notes[0]}") + markup.notices(card.notices)
