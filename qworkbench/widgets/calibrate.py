"""Step 2: choose the calibration text, read it, and watch what it does inside the model."""

import re
from typing import Any

import ipywidgets as widgets

from qworkbench.data.calibration import DEFAULT_SAMPLES
from qworkbench.data.calibration_set import Calibration
from qworkbench.study import Study
from qworkbench.widgets import markup
from qworkbench.widgets.controls import card, field, row, set_style, show, styled
from qworkbench.widgets.panel import Call, StudyPanel
from qworkbench.widgets.player import Player
from qworkbench.widgets.text_source import TextSource, length_field


class CalibratePanel(StudyPanel):
    """Chooses the study's calibration text, and plays it through the model."""

    _step = "Calibrate"
    _measures = ("activations",)
    _title = "Show it some text"
    _lead = (
        "A few input channels are far larger than the rest, and rounding their weights hurts most. "
        "Calibration text is how a method finds out which."
    )

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self._source = TextSource(self._guarded(self._show_settings), for_calibration=True)
        self._samples = field(
            widgets.BoundedIntText,
            "Samples",
            "How many windows of text to use. More are slower, and help less and less.",
            self._guarded(self._show_settings),
            value=DEFAULT_SAMPLES,
            min=1,
            max=4096,
        )
        self._length = length_field(
            "Sample length",
            "Tokens in each window",
            study.summary.context,
            self._guarded(self._show_settings),
        )
        self._choose = self._button("Use this text", "Cut the text into samples", self._calibrate)
        self._summary = widgets.HTML()

        self._sample = field(widgets.IntSlider, "Read sample", "Which one to read", self._redraw, min=1, max=1)
        self._words = widgets.HTML()
        self._reader = card(styled(self._sample, "inline"), self._words)

        self._show_settings()
        self._lay_out(
            row(self._source.menu, self._samples, self._length, self._choose),
            self._source.details,
            self._status,
            self._summary,
            self._reader,
            Player(study, self._show_python),
        )

    def _call(self, text: Any) -> Call:
        settings = {"samples": self._samples.value, "seq_len": self._length.value}
        return Call("calibrate", (text,), settings)

    def _show_settings(self) -> None:
        self._show_python(str(self._call(self._source.as_python())))

    def _calibrate(self) -> None:
        self._show_settings()
        self._submit("Reading the text", self._call(self._source.read()), Call("activations", (1,)), timed=False)

    @classmethod
    def _has_result(cls, study: Study) -> bool:
        return study.calibration is not None

    def _refresh(self) -> None:
        calibration = self._study.calibration
        self._source.refresh()
        self._choose.disabled = self._busy
        set_style(self._choose, "primary", calibration is None)
        show(self._reader, calibration)
        if calibration is None:
            self._summary.value = markup.empty("Choose a text, to read it and to watch the model take it in.")
        else:
            self._draw_text(calibration)

    def _draw_text(self, calibration: Calibration) -> None:
        facts = (
            calibration.text,
            markup.count(len(calibration.windows), "sample"),
            markup.count(calibration.tokens, "token"),
            f"hash {calibration.hash[:8]}",
        )
        self._summary.value = "".join(map(markup.badge, facts)) + markup.notices(calibration.notices)
        self._sample.max = len(calibration.windows)
        window = calibration.windows[self._sample.value - 1]
        text = re.sub(r"\n\s*\n", "\n", self._study.tokenizer.decode(list(window)))  # blank lines only take room
        self._words.value = markup.text(text.strip(), "sample")
