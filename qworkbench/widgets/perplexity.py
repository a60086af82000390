"""Step 6: measure how much worse each variant predicts text, and whether that is more than noise."""

from functools import partial
from typing import Any

import ipywidgets as widgets

from qworkbench.data.evaluation import Protocol
from qworkbench.measures.perplexity import Scores
from qworkbench.study import Study
from qworkbench.widgets import markup
from qworkbench.widgets.controls import button, field, row
from qworkbench.widgets.figure import Board
from qworkbench.widgets.panel import Call, StudyPanel
from qworkbench.widgets.picker import VariantPicker
from qworkbench.widgets.text_source import TextSource, length_field
from qworkbench.widgets.worker import Task

QUICK_WINDOWS = 8

_GUIDE = (
    "Lower is better for perplexity, and for KL: the distance from the original's predictions. "
    "A difference whose interval includes zero may be noise."
)


class PerplexityPanel(StudyPanel):
    """Scores the original and its variants on the same text."""

    _step = "Perplexity"
    _measures = ("perplexity",)
    _title = "Measure the cost"
    _lead = "Perplexity is how surprised a model is by real text. All the models are scored on the same windows."

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        changed = self._guarded(partial(self._show_call, True))
        self._picker = VariantPicker("Score this variant beside the original", changed)
        self._source = TextSource(changed, for_calibration=False)
        self._length = length_field(
            "Window",
            "Longer windows give lower perplexities. Most papers use 2,048.",
            study.summary.context,
            changed,
        )
        self._overlap = field(
            widgets.Dropdown,
            "Stride",
            "Overlapping windows give each token more context, and take longer. Most papers use none.",
            changed,
            options=[("No overlap", 1), ("Half a window", 2), ("A quarter", 4)],
        )
        self._protocol = field(
            widgets.Dropdown,
            "Protocol",
            "The model's starts each window with BOS if its own prompts have it. The papers' never adds BOS.",
            changed,
            options=[("The model's", "model"), ("The papers'", "papers")],
        )
        self._windows = field(
            widgets.BoundedIntText,
            "Quick windows",
            "How many windows a quick run spreads through the text",
            changed,
            value=QUICK_WINDOWS,
            min=1,
            max=100_000,
        )
        quick, full = (self._guarded(partial(self._start, is_quick)) for is_quick in (True, False))
        self._quick = button("Quick run", "Score a part of the text", quick, "primary", "right")
        self._full = button("Full test set", "Score all of the text, which may take long", full)
        self._board = Board("Press Quick run for a first figure, with its error bar.", describe=self._describe)
        self._show_call(True)
        self._lay_out(
            row(self._source.menu, self._length, self._overlap, self._protocol, self._windows, self._quick, self._full),
            self._source.details,
            self._picker,
            self._status,
            self._board,
        )

    def _call(self, names: list[str], text: Any, quick: bool) -> Call:
        length, parts = self._length.value, self._overlap.value
        cut = {"seq_len": length, "stride": None if parts == 1 else length // parts}
        named = {} if self._protocol.value == "model" else {"protocol": self._protocol.value}
        return Call(
            "perplexity",
            tuple(names),
            {"text": text, **cut, "windows": self._windows.value if quick else None, **named},
        )

    def _show_call(self, quick: bool) -> None:
        shown = self._call(self._picker.to_write(self._study), self._source.as_python(), quick)
        self._show_python(f"scores = {shown}", "scores.plot()")

    def _start(self, quick: bool) -> None:
        self._show_call(quick)
        self._submit("Scoring", self._call(self._picker.or_original, self._source.read(), quick))

    def _on_progress(self, task: Task) -> None:
        if task.progress and task.progress.partial:
            self._draw(task.progress.partial)

    def _hear(self, change: str) -> None:
        if change in self._measures:  # the scores on show may be the same, with another badge or other runs under them
            self._board.draw(None)

    def _refresh(self) -> None:
        self._source.refresh()
        self._picker.refresh(self._study)
        self._quick.disabled = self._full.disabled = self._busy
        if not self._busy:
            self._draw(self._latest("perplexity"))

    def _draw(self, scores: Scores | None) -> None:
        self._board.draw(scores, str(scores and scores.protocol.cut))

    def _describe(self, scores: Scores) -> str:
        """The other runs follow, so that a quick one never hides a longer one."""
        badge = markup.badge("Still running") if self._busy else _extent(scores.protocol)
        others = [each for each in self._study.results.tables("perplexity") if each.protocol != scores.protocol]
        earlier = "".join(
            "<br>" + markup.badge("Earlier") + _extent(each.protocol) + markup.result(each) for each in others
        )
        return badge + markup.result(scores) + (markup.hint(_GUIDE) if len(scores) > 1 else "") + earlier


def _extent(protocol: Protocol) -> str:
    kind = "Stopped" if protocol.planned else "Partial"
    share = f"{kind} run: {protocol.windows:,} of {protocol.total_windows:,} windows"
    return markup.badge(share, "warning") if protocol.partial else markup.badge("Whole text", "good")
