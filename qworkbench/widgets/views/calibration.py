"""Is there enough calibration, and is it of the right kind?"""

from typing import Any

import ipywidgets as widgets

from qworkbench.study import Study
from qworkbench.widgets.controls import field, row, show
from qworkbench.widgets.figure import Board
from qworkbench.widgets.panel import Call
from qworkbench.widgets.text_source import TextSource
from qworkbench.widgets.views.view import View, bits_field


class CalibrationCurvePanel(View):
    """Plots the selected layer's held-out error against the number of samples, for one text or two."""

    _step = "Calibration"
    _measures = ("calibration_curve",)
    _title = "Is the calibration enough?"
    _lead = (
        "With too little, GPTQ fits what it has seen, and fails on other text. Look for the solid line to level off."
    )

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self._bits = bits_field(self._redraw)
        self._compare = field(widgets.Checkbox, "Compare another", "Calibrate on a second text too", self._redraw)
        self._source = TextSource(self._redraw, for_calibration=True, first="Built-in text")
        self._go = self._button("Measure", "Solve the layer on more and more samples", self._start, "primary", "right")
        self._board = Board("Press Measure to solve this layer on 1, 2, 4 and more samples.")
        self._lay_out(
            row(self._menu("layer"), self._bits, self._compare, self._source.menu, self._go),
            self._source.details,
            self._status,
            self._board,
        )

    def _call(self, against: Any) -> Call:
        return Call("calibration_curve", (self._study.selection.layer,), {"against": against, "bits": self._bits.value})

    def _start(self) -> None:
        self._submit("Measuring", self._call(self._source.read() if self._compare.value else None))

    def _draw(self) -> None:
        self._source.refresh()
        show(self._source.menu, self._compare.value)
        if not self._compare.value:
            show(self._source.details, False)
        self._go.disabled = self._busy
        self._show_calls(self._call(self._source.as_python() if self._compare.value else None))
        self._board.draw(self._latest("calibration_curve"))
