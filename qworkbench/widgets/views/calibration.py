"""Is there enough calibration, and is it of the right kind?"""

from collections.abc import Hashable
from typing import Any

import ipywidgets as widgets

from qworkbench.measures.calibration_curve import CalibrationCurve
from qworkbench.study import Study
from qworkbench.widgets import markup
from qworkbench.widgets.board import Board
from qworkbench.widgets.controls import field, row, show, styled
from qworkbench.widgets.measuring import MeasuringPanel
from qworkbench.widgets.panel import Call
from qworkbench.widgets.text_source import NO_TEXT, TextSource
from qworkbench.widgets.views.view import View, bits_field

LITTLE = 0.03  # of the error


class CalibrationCurvePanel(View):
    """Plots the selected layer's held-out error against the number of samples, for one text or two."""

    _step = "Calibration"
    _measures = ("calibration_curve",)
    _title = "Is the calibration enough?"
    _lead = "With too little, GPTQ fits only what it has seen. The solid line should level off."
    _needs = "calibration"
    _adopts = True

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self._bits = bits_field(self._redraw)
        self._compare = field(widgets.Checkbox, "Compare another", "Calibrate on a second text too", self._redraw)
        self._source = TextSource(self._redraw, for_calibration=True, first="Built-in text")
        self._go = self._button("Measure", "Solve the layer on more and more samples", self._start, "primary", "main")
        self._board = Board("Press Measure to solve this layer on 1, 2, 4 and more samples.", answer=_answer)
        self._form = row(self._menu("layer"), self._bits, self._compare, self._go)
        self._second = styled(row(self._source.menu, self._source.about, styled(self._source.details, "grow")), "tight")
        self._lay_out(self._form, self._second, self._status, self._board)

    def _settings(self) -> Hashable:
        return self._study.selection.layer, self._bits.value, self._compare.value and self._source.settings

    def _protocol(self, result: CalibrationCurve) -> Hashable:
        return result  # two texts may go by one name, so nothing less tells curves apart

    def _adopt(self, result: CalibrationCurve) -> None:
        _, *second = result.curves
        self._bits.value, self._compare.value = result.scheme.bits, bool(second)
        if second:
            self._source.adopt(second[0])

    def _hear(self, change: str) -> None:
        if self._is_own_change and change == self._event:
            self._gave[self._running] = self._newest()
        super()._hear(change)

    def _take_up(self) -> None:
        if (curve := self._newest()) and curve.layer == self._study.selection.layer:
            MeasuringPanel._take_up(self)

    def _call(self, against: Any) -> Call:
        return Call("calibration_curve", (self._study.selection.layer,), {"against": against, "bits": self._bits.value})

    def _start(self) -> None:
        self._submit("Measuring", self._call(self._source.read() if self._compare.value else None))

    def _draw(self) -> None:
        self._source.refresh()
        show(self._second, self._compare.value)
        self._lock(self._form, self._second)
        self._go.disabled = self._busy
        if self._compare.value and not self._source.is_given:
            self._show_python(NO_TEXT)
        else:
            self._show_calls(self._call(self._source.as_python() if self._compare.value else None))
        self._board.draw(self._shown)


def _answer(curve: CalibrationCurve) -> str:
    *earlier, last = next(iter(curve.curves.values()))
    side = "worse than" if last.held_out > curve.rtn else "against"
    words = f"With {last.tokens:,} tokens, GPTQ leaves {last.held_out:.1%} of error on held-out text"
    words += f", {side} {curve.rtn:.1%} with none."
    if not (earlier and earlier[-1].held_out):
        return markup.answer(words)
    gain = 1 - last.held_out / earlier[-1].held_out
    return markup.answer(
        words, f"The last step took off {gain:.0%}, so more text would {'help' if gain > LITTLE else 'change little'}."
    )
