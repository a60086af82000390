"""Can I trust it? A verdict on each variant, its loss against its size, and the evidence behind each figure."""

import math
import re
from collections.abc import Hashable
from typing import Any

import ipywidgets as widgets

from qworkbench.core.display import ORIGINAL, listed
from qworkbench.core.errors import TextError
from qworkbench.measures.scorecard.page import band_html, behaviour_html, conclusion, figures_html, verdict_html
from qworkbench.measures.scorecard.result import Scorecard
from qworkbench.study import Study
from qworkbench.widgets import markup
from qworkbench.widgets.board import Board
from qworkbench.widgets.controls import field, row, show, styled
from qworkbench.widgets.evidence import EvidencePanel
from qworkbench.widgets.figure import FigureView
from qworkbench.widgets.measuring import MeasuringPanel
from qworkbench.widgets.panel import Call
from qworkbench.widgets.picker import VariantPicker
from qworkbench.widgets.scorecard_table import ScorecardTable
from qworkbench.widgets.text_source import NO_TEXT, TextSource
from qworkbench.widgets.worker import Task

DEPTHS = {"Brief": {"brief": True}, "Quick": {}, "Thorough": {"thorough": True}}


class ScorecardPanel(MeasuringPanel):
    """Scores variants on every kind of text and on behaviour. A click on a figure opens its evidence."""

    _step = "Scorecard"
    _measures = ("scorecard", "tasks")  # it shows the tasks that a cell has added to a scorecard
    _title = "Can I trust it?"
    _lead = "Each variant against the original, on five kinds of text. Click any figure to read what is behind it."

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        changed = self._redraw
        self._drawn: tuple[Scorecard | None, bool] = None, False
        self._picker = VariantPicker("Score this variant against the original", changed)
        self._source = TextSource(changed, for_calibration=False, optional=True)
        tip = "Brief leaves out long context, JSON and tools. Thorough goes on until its intervals are narrow."
        self._depth = field(widgets.ToggleButtons, "Depth", tip, changed, options=[*DEPTHS], value="Quick")
        self._with_prompts = field(widgets.Checkbox, "Own prompts", "A further column, from your own requests", changed)
        self._prompts = field(widgets.Textarea, "Your prompts", "One on each line", changed, rows=2)
        self._go = self._button("Score", "Measure, and give a verdict", self._start, "primary", "main")
        self._answer, self._verdicts = widgets.HTML(), styled(widgets.HTML(), "verdicts")
        self._tables = [ScorecardTable(part, self._guarded(self._open)) for part in (figures_html, behaviour_html)]
        self._sizes = FigureView()
        self._comparison = styled(widgets.Box([self._answer, self._sizes]), "halves")
        self._evidence = EvidencePanel(study, self._show_evidence)
        self._evidence_lines = ""
        self._board = Board("", describe=_notes)
        self._frontier = Board("", answer=lambda _: markup.hint("Variants that were measured on one text only:"))
        self._others = widgets.HTML()
        self._form = row(
            self._depth, styled(self._source.menu, "narrow"), self._with_prompts, styled(self._picker, "grow"), self._go
        )
        self._lay_out(
            self._form,
            self._source.details,
            self._prompts,
            self._status,
            self._comparison,
            self._tables[0],
            self._verdicts,
            self._tables[1],
            self._evidence,
            self._board,
            self._frontier,
            self._others,
        )

    @classmethod
    def _has_result(cls, study: Study) -> bool:
        return study.results.latest("scorecard") is not None

    def _settings(self) -> Hashable:
        return self._depth.value, self._source.settings, self._with_prompts.value and self._prompts.value

    def _adopt(self, result: Scorecard) -> None:
        self._depth.value = result.method.partition(" ")[0]
        text = re.search(r"your text is (.*?) \(hash ", result.method)
        self._source.adopt(text[1] if text else None)
        asked = [
            each.label for row in [*result.values()][:1] for each in getattr(row.columns.get("prompts"), "passages", ())
        ]
        self._with_prompts.value = bool(asked)
        self._prompts.value = "\n".join(asked) or self._prompts.value

    def _call(self, names: list[str], text: Any) -> Call:
        lines = [line for line in self._prompts.value.splitlines() if line.strip()]
        prompts = lines if self._with_prompts.value and lines else None
        return Call("scorecard", tuple(names), {**DEPTHS[self._depth.value], "text": text, "prompts": prompts})

    def _start(self) -> None:
        if self._with_prompts.value and not self._prompts.value.strip():
            raise TextError("There are no prompts yet.", "Write one on each line, or untick “Own prompts”.")
        self._submit("Scoring", self._call(self._picker.chosen, self._source.read()))

    def _open(self, card: Scorecard, name: str, key: str) -> None:
        for table in self._tables:
            table.selected = f"{[*card].index(name)} {key}"
        self._evidence.look_at(card, name, key)

    def _show_evidence(self, lines: str) -> None:
        self._evidence_lines = lines
        self._show_lines()

    def _show_lines(self) -> None:
        if not self._source.is_given or not self._picker.chosen:
            self._show_python(NO_TEXT if self._picker.chosen else "# Tick a variant first.")
            return
        is_open = self._evidence.is_open and self._evidence_lines
        names = self._picker.chosen if self._picker.to_write(self._study) and not is_open else []
        self._show_python(f"card = {self._call(names, self._source.as_python())}", is_open or "card")

    def _on_progress(self, task: Task) -> None:
        if task.progress and task.progress.partial:
            self._draw(task.progress.partial)

    def _refresh(self) -> None:
        self._source.refresh()
        self._picker.refresh(self._study)
        self._lock(self._form, self._source.details, self._prompts)
        show(self._prompts, self._with_prompts.value)
        self._go.disabled = self._busy or not self._picker.chosen
        if not self._busy or not self._drawn[1]:
            self._draw(self._shown)
        self._show_lines()

    def _draw(self, card: Scorecard | None) -> None:
        self._evidence.keep_to(card)
        for table in self._tables:
            table.draw(card)
            table.selected = table.selected if self._evidence.is_open else ""
        finished = [name for name in card or () if card and (card[name].finished or not self._busy)]
        if card is not self._drawn[0] or self._busy != self._drawn[1]:
            self._drawn = card, self._busy
            self._verdicts.value = "".join(verdict_html(name, card.verdicts[name]) for name in finished) if card else ""
            self._sizes.draw(card.plot(against="size") if card and finished and not self._busy else None)
        show(self._verdicts, finished)
        self._board.draw(None if self._busy else card)

        unscored = [] if self._busy else [name for name in self._study.variants if name not in (card or ())]
        self._answer.value = self._sum_up(card, unscored)
        show(self._comparison, self._answer.value)
        frontier = self._latest("frontier")
        self._frontier.draw(frontier if {*unscored} & {*(frontier or ())} - {ORIGINAL} else None)
        others = [each for each in self._study.results.tables("scorecard") if each is not card]
        self._others.value = markup.folded(
            f"Other runs ({len(others)})",
            "".join(
                markup.hint(each.protocol) + "".join(map(verdict_html, each, each.verdicts.values())) for each in others
            ),
        )
        show(self._others, others and not self._busy)

    def _sum_up(self, card: Scorecard | None, unscored: list[str]) -> str:
        if self._busy:
            return ""
        if card:
            bands = "".join(
                f"<div>{markup.model_name(name, card.colours[name])}{band_html(card.verdicts[name].band)}</div>"
                for name in sorted(card, key=lambda name: max(card[name].kl.values(), default=math.inf))
            )
            waiting = f"Not scored yet: {listed(unscored)}." if unscored else ""
            return f'{markup.answer(conclusion(card), waiting)}<div class="qw-bands">{bands}</div>'
        if not self._study.variants:
            return markup.empty("Make a variant in the Goal or the Quantize step.")
        return markup.empty(f"Press Score for a verdict{' with these settings' * self._is_done()}.")


def _notes(card: Scorecard) -> str:
    return markup.hint(card.notes[0]) + markup.notices(card.notices)
