"""Step through GPTQ, one column at a time."""

from functools import partial

import ipywidgets as widgets

from qworkbench.measures.gptq_step import GptqStep
from qworkbench.study import Study
from qworkbench.widgets import markup
from qworkbench.widgets.board import Board
from qworkbench.widgets.controls import field, row, styled
from qworkbench.widgets.panel import Call
from qworkbench.widgets.views.view import View, bits_field, group_field, group_sizes, steady


class GptqPanel(View):
    """Shows a few outputs of the selected layer as GPTQ rounds each column and pushes its error onto the rest."""

    _step = "GPTQ"
    _measures = ("gptq_step",)
    _adopts = True
    _title = "Watch GPTQ work"
    _lead = "Each column is rounded, and those still to come are moved to cancel what that did."
    _needs = "calibration"

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        changed = self._redraw
        self._bits, self._group = bits_field(changed), group_field(changed)
        self._columns = field(
            widgets.IntSlider, "Columns rounded", "Those with the largest inputs go first", changed, value=1
        )
        back = self._button("Step back", "Undo the last column", partial(self._move, -1), "repeats")
        ahead = self._button(
            "Round the next column", "And push its error on", partial(self._move, 1), "primary", "main", "repeats"
        )
        self._board = Board("", None, _notes, _answer)
        self._lay_out(
            row(self._menu("layer"), self._bits, self._group),
            row(styled(self._columns, "inline", "grow"), styled(back, "right"), ahead),
            steady(self._status),
            self._board,
        )

    def _move(self, columns: int) -> None:
        self._columns.value += columns

    def _wanted(self) -> Call:
        layer = self._study.structure.viewed_layers[str(self._study.selection.layer)]
        if scheme := self._scheme_to_take():
            self._bits.value = scheme.bits
        group_sizes(self._group, self._study, (scheme.group_size or "channel") if scheme else None)
        self._columns.max = layer.inputs
        settings = {"columns": self._columns.value, "bits": self._bits.value, "group_size": self._group.value}
        return Call("gptq_step", (layer.name,), settings)

    def _adopt(self, result: GptqStep) -> None:
        group_sizes(self._group, self._study, result.scheme.group_size or "channel")
        self._columns.max = len(result.gptq_error)
        self._bits.value, self._columns.value = result.scheme.bits, result.done

    def _draw(self) -> None:
        self._show_calls(self._wanted())
        self._board.draw(self._shown, awaited=self._busy)


def _answer(step: GptqStep) -> str:
    now, plain = (own[step.done - 1] if step.done else 0 for own in (step.gptq_error, step.rtn_error))
    words = f"After {markup.count(step.done, 'column')}, the output is {now:.2%} off, and {plain:.2%} without GPTQ."
    fair = "That is on the calibration that it fits, which flatters it. Microscope judges on held-out text."
    return markup.answer(words, fair)


def _notes(step: GptqStep) -> str:
    return markup.hint(" · ".join(f"{name.capitalize()}: {value}" for name, value in step.table().rows))
