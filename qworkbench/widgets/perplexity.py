"""Measure how much worse each variant predicts text, and whether that is more than noise."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import ipywidgets as widgets

from qworkbench.core.display import ORIGINAL
from qworkbench.data.chats import bos_ids
from qworkbench.data.evaluation import Protocol
from qworkbench.measures.perplexity import Scores
from qworkbench.measures.scorecard.bands import BANDS, band_of
from qworkbench.study import Study
from qworkbench.widgets import markup
from qworkbench.widgets.board import Board
from qworkbench.widgets.controls import choose, field, row, show, styled
from qworkbench.widgets.measuring import MeasuringPanel
from qworkbench.widgets.panel import Call
from qworkbench.widgets.picker import VariantPicker
from qworkbench.widgets.text_source import NO_TEXT, TextSource, length_field
from qworkbench.widgets.worker import Task

QUICK_WINDOWS = 8


class PerplexityPanel(MeasuringPanel):
    """Scores the original and its variants on the same text."""

    _step = "Perplexity"
    _measures = ("perplexity",)
    _title = "Measure the cost"
    _lead = "Perplexity is how surprised a model is by real text. All the models are scored on the same windows."

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        changed = self._redraw
        self._is_quick = True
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
        self._convention = field(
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
        self._full = self._button(
            "Full test set", "Score all of the text, which may take long", partial(self._start, False), "right"
        )
        self._quick = self._button(
            "Quick run", "Score a part of the text", partial(self._start, True), "primary", "main"
        )
        self._board = Board("Press Quick run for a first figure, with its error bar.", None, _notes, self._answer)
        self._others = styled(widgets.HTML(), "scrolls")
        self._form = row(
            self._source.menu, self._length, self._overlap, self._convention, self._windows, self._full, self._quick
        )
        self._lay_out(self._form, self._source.details, self._picker, self._status, self._board, self._others)

    def _settings(self) -> Hashable:
        return self._source.settings, self._length.value, self._overlap.value, self._convention.value

    def _protocol(self, result: Scores) -> Hashable:
        return result.protocol.cut

    def _adopt(self, result: Scores) -> None:
        cut = result.protocol
        self._source.adopt(cut.text)
        choose(self._length, cut.seq_len, f"{cut.seq_len:,} tokens")
        choose(self._overlap, cut.seq_len / cut.stride if cut.stride else 1, f"{cut.stride} tokens")
        self._convention.value = "papers" if bos_ids(self._study.tokenizer) and not cut.bos else "model"
        self._is_quick = (wanted := cut.planned or cut.windows) < cut.total_windows
        self._windows.value = wanted if self._is_quick else self._windows.value

    def _call(self, names: list[str], text: Any) -> Call:
        length, parts = self._length.value, self._overlap.value
        settings = {"text": text, "seq_len": length, "stride": None if parts == 1 else max(1, round(length / parts))}
        settings |= {"windows": self._windows.value if self._is_quick else None}
        settings |= {} if self._convention.value == "model" else {"protocol": self._convention.value}
        return Call("perplexity", tuple(names), settings)

    def _start(self, quick: bool) -> None:
        self._is_quick = quick
        self._submit("Scoring", self._call(self._picker.or_original, self._source.read()))

    def _on_progress(self, task: Task) -> None:
        if task.progress and task.progress.partial:
            self._draw(task.progress.partial)

    def _refresh(self) -> None:
        self._source.refresh()
        self._picker.refresh(self._study)
        self._lock(self._form, self._source.details)
        self._quick.disabled = self._full.disabled = self._busy
        if self._source.is_given:
            shown = self._call(self._picker.to_write(self._study), self._source.as_python())
            self._show_python(f"scores = {shown}", "scores.plot()")
        else:
            self._show_python(NO_TEXT)
        if not self._busy:
            self._draw(self._shown)

    def _draw(self, scores: Scores | None) -> None:
        """The other runs follow, each under its own settings, so that a quick one never hides a longer one."""
        self._board.draw(scores, str(scores and scores.protocol.cut))
        others = [each for each in self._study.results.tables("perplexity") if each is not scores]
        listed = "".join(_extent(each.protocol) + markup.result(each) for each in others)
        self._others.value = markup.folded(f"Other runs ({len(others)})", listed)
        show(self._others, others)

    def _answer(self, scores: Scores) -> str:
        badge = markup.badge("Still running") if self._busy else _extent(scores.protocol)
        names = sorted((name for name in scores if name != ORIGINAL), key=lambda name: scores[name].kl)
        words = f"the original's perplexity is {scores[ORIGINAL].perplexity:.2f}"
        words = f"On {scores.protocol.text}, {_compared(scores, names[0]) if names else words}."
        worst = f"At the other end, {_compared(scores, names[-1])}." if names[1:] else ""
        return markup.answer(words, worst, badge=badge) + markup.table(scores.table(), scores.colours)


def _compared(scores: Scores, name: str) -> str:
    difference = scores.difference(name)
    share, (low, high) = difference.value / scores[ORIGINAL].perplexity, difference.interval or (0, 0)
    noise = ", which may be noise" * (low <= 0 <= high)
    side, band = "more" if share >= 0 else "less", BANDS[band_of(scores[name].kl)]
    return f"{name} is {band}: {abs(share):.1%} {side} surprised than the original{noise}"


def _notes(scores: Scores) -> str:
    return markup.hint(scores.table().notes[0]) + markup.notices(scores.notices)


def _extent(protocol: Protocol) -> str:
    kind = "Stopped" if protocol.planned else "Partial"
    share = f"{kind} run: {protocol.windows:,} of {protocol.total_windows:,} windows"
    return markup.badge(share, "warning") if protocol.partial else markup.badge("Whole text", "good")
