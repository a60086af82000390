"""Choose the calibration text, read it, and watch what it does inside the model."""

import re
from collections.abc import Hashable
from typing import Any

import ipywidgets as widgets

from qworkbench.data.calibration import DEFAULT_SAMPLES
from qworkbench.data.calibration_set import Calibration
from qworkbench.study import Study
from qworkbench.widgets import markup
from qworkbench.widgets.controls import card, choose, field, row, set_style, show, styled
from qworkbench.widgets.measuring import MeasuringPanel
from qworkbench.widgets.panel import Call
from qworkbench.widgets.player import Player
from qworkbench.widgets.text_source import NO_TEXT, TextSource, length_field


class CalibratePanel(MeasuringPanel):
    """Chooses the study's calibration text, and plays it through the model."""

    _step = "Calibrate"
    _measures = ("activations",)
    _title = "Show it some text"
    _lead = "A few input channels are far larger than the rest, and rounding hurts most there. Calibration finds them."
    _needs = "model"

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self._source = TextSource(self._redraw, for_calibration=True)
        self._samples = field(
            widgets.BoundedIntText,
            "Samples",
            "How many windows of text to use. More are slower, and help less and less.",
            self._redraw,
            value=DEFAULT_SAMPLES,
            min=1,
            max=4096,
        )
        self._length = length_field("Sample length", "Tokens in each window", study.summary.context, self._redraw)
        self._choose = self._button("Use this text", "Cut the text into samples", self._calibrate, "main")
        self._form = row(self._source.menu, self._samples, self._length, self._source.about, self._choose)
        self._summary = widgets.HTML()
        self._player_lines = ""
        self._player = Player(study, self._show_player)

        self._sample = field(widgets.IntSlider, "Read sample", "Which one to read", self._redraw, min=1, max=1)
        self._words = widgets.HTML()
        self._reader = card(styled(self._sample, "inline"), self._words)
        self._lay_out(self._form, self._source.details, self._status, self._summary, self._player, self._reader)

    @property
    def _event(self) -> str:
        return "calibration"

    @property
    def _shown(self) -> Calibration | None:
        calibration = self._study.calibration
        return calibration if calibration and self._gave.get(self._settings()) == calibration.hash else None

    def _newest(self) -> Calibration | None:
        return self._study.calibration

    def _protocol(self, result: Calibration) -> str:
        return result.hash

    def _settings(self) -> Hashable:
        return self._source.settings, self._samples.value, self._length.value

    def _adopt(self, result: Calibration) -> None:
        path, samples, length = result.asked or (None, len(result.windows), None)
        length = length or max(map(len, result.windows))
        self._source.adopt(result.text, path)
        self._samples.max = max(self._samples.max, samples)
        self._samples.value = samples
        choose(self._length, length, f"{length:,} tokens")

    def _call(self, text: Any) -> Call:
        return Call("calibrate", (text,), {"samples": self._samples.value, "seq_len": self._length.value})

    def _calibrate(self) -> None:
        self._submit("Reading the text", self._call(self._source.read()), Call("activations", (1,)), timed=False)

    def _show_player(self, lines: str) -> None:
        self._player_lines = lines
        if hasattr(self, "_reader"):
            self._show_lines()

    def _show_lines(self) -> None:
        first = str(self._call(self._source.as_python())) if self._source.is_given else NO_TEXT
        self._show_python(first, *([self._player_lines] if self._shown and self._source.is_given else []))

    @classmethod
    def _has_result(cls, study: Study) -> bool:
        return study.calibration is not None

    def _refresh(self) -> None:
        calibration, in_use = self._shown, self._study.calibration
        self._source.refresh()
        self._lock(self._form, self._source.details)
        self._choose.disabled = self._busy
        set_style(self._choose, "primary", calibration is None)
        show(self._reader, calibration)
        show(self._player, calibration)
        self._show_lines()
        if calibration is not None:
            self._draw_text(calibration)
        elif in_use is None or self._busy:
            self._summary.value = markup.empty("Choose a text, to read it and to watch the model take it in.")
        else:
            still = f"These settings are not in use yet: methods still learn from {describe(in_use)}."
            self._summary.value = markup.notices([f"{still} Press “Use this text” to change that."])

    def _draw_text(self, calibration: Calibration) -> None:
        self._summary.value = markup.hint(f"Methods learn from {describe(calibration)}.")
        self._summary.value += markup.notices(calibration.notices)
        self._sample.max = len(calibration.windows)
        window = calibration.windows[self._sample.value - 1]
        text = re.sub(r"\n\s*\n", "\n", self._study.tokenizer.decode(list(window)))  # blank lines only take room
        self._words.value = markup.text(text.strip(), "sample")


def describe(calibration: Calibration) -> str:
    return f"{markup.count(calibration.tokens, 'token')} of {calibration.text}"
