"""Any registered measure that has no view of its own, with a form made from its signature."""

import ipywidgets as widgets

from qworkbench.measures.common.measure import MEASURES, typed_setting
from qworkbench.study import Study
from qworkbench.widgets import markup
from qworkbench.widgets.board import Board
from qworkbench.widgets.controls import field, offer, replace_children, row, show, styled
from qworkbench.widgets.panel import VIEWED, Call
from qworkbench.widgets.picker import VariantPicker
from qworkbench.widgets.views.view import View


def without_a_view() -> list[str]:
    return [name for name in MEASURES if name not in VIEWED]


class MeasurePanel(View):
    """Runs the measures that a notebook or another package has added."""

    _step = "More"
    _title = "Run another measure"
    _lead = "These are the measures that a notebook or another package has added."

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self._formed: object = None
        self._choice = field(widgets.Dropdown, "Measure", "Which one to run", self._redraw)
        self._boxes = row()
        self._typed_for: dict[str, object] = {}  # by measure, what the boxes held when its last result came
        self._picker = VariantPicker("Measure this variant", self._redraw)
        self._go = self._button("Run", "Measure, and keep the result", self._start, "primary", "main")
        self._board = Board("", answer=self._caption)
        menus = row(styled(self._choice, "medium"), self._boxes, self._go)
        self._lay_out(menus, self._picker, self._status, self._board)

    def _call(self) -> Call:
        measure = MEASURES[self._choice.value]
        names = self._picker.to_write(self._study) if measure.takes_variants else []
        typed = {box.description: typed_setting(box.value) for box in self._boxes.children if box.value}
        return Call("measure", (measure.name, *names), typed)

    def _start(self) -> None:
        self._submit("Measuring", self._call())

    def _hear(self, change: str) -> None:
        self._typed_for.pop(change, None)

    def _draw(self) -> None:
        offer(self._choice, [(MEASURES[name].title, name) for name in without_a_view()])
        measure = MEASURES.get(self._choice.value)
        self._go.disabled = self._busy or measure is None
        self._picker.refresh(self._study)
        show(self._picker, measure and measure.takes_variants)
        if measure is not None and measure is not self._formed:
            self._formed = measure
            hints = {key: "needed" if value is ... else repr(value) for key, value in measure.defaults.items()}
            tip = "Leave it empty for the default"
            replace_children(
                self._boxes, [field(widgets.Text, k, tip, self._redraw, placeholder=h) for k, h in hints.items()]
            )
        self._show_python(str(self._call()) if measure else "study.results")
        self._board.invitation = measure.summary if measure else "No measure has been added."
        self._lock(self._boxes, self._choice)
        result, typed = measure and self._latest(measure.name), [box.value for box in self._boxes.children]
        self._board.draw(
            result if measure and result and self._typed_for.setdefault(measure.name, typed) == typed else None
        )

    def _caption(self, result: object) -> str:
        """A cell may have given other settings than the boxes hold."""
        protocol = self._study.results.of(self._choice.value)[-1].protocol
        return markup.hint(f"Measured with {protocol}.") if protocol else ""
