"""Why does this layer suffer, and why do some methods do better on it?"""

import ipywidgets as widgets

from qworkbench.grids import Scheme
from qworkbench.measures.microscope import Microscope
from qworkbench.study import Study
from qworkbench.widgets import markup
from qworkbench.widgets.board import Board
from qworkbench.widgets.controls import field, row, styled
from qworkbench.widgets.panel import Call
from qworkbench.widgets.views.view import View, bits_field, group_field, group_sizes, steady
from qworkbench.widgets.wording import method_title

ALWAYS = ("rtn", "awq", "gptq")
OTHERS = ("clip", "hqq", "clip+gptq", "awq+gptq", "clip+gptq+descent")
_GUIDE = (
    "Output maps are outputs by held-out tokens. GPTQ moves the weights further, in directions that the inputs "
    "seldom take. The Hessian's spectrum is how much of the inputs lies in each direction: the steeper it falls, the "
    "more GPTQ can gain."
)


class MicroscopePanel(View):
    """Quantizes the selected layer by itself, with each method's errors on one colour scale."""

    _step = "Microscope"
    _measures = ("microscope",)
    _adopts = True
    _title = "Look inside a layer"
    _lead = "One layer is rounded by several methods, and each is judged on held-out text."
    _needs = "calibration"

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        changed = self._redraw
        self._bits, self._group = bits_field(changed), group_field(changed)
        self._method = field(widgets.Dropdown, "Method", f"To try beside {', '.join(ALWAYS)}", changed, options=OTHERS)
        self._symmetric = field(
            widgets.Checkbox, "Symmetric", "Otherwise the grid has a zero point", changed, value=True
        )
        self._board = Board("", None, _notes, _answer)
        self._lay_out(
            row(self._menu("layer"), self._bits, self._group, styled(self._method, "narrow"), self._symmetric),
            steady(self._status),
            self._board,
        )

    def _wanted(self) -> Call:
        if scheme := self._scheme_to_take():
            self._take(scheme)
        group_sizes(self._group, self._study)
        settings = {"bits": self._bits.value, "group_size": self._group.value, "symmetric": self._symmetric.value}
        return Call(
            "microscope", (self._study.selection.layer,), {"methods": [*ALWAYS, self._method.value], **settings}
        )

    def _adopt(self, result: Microscope) -> None:
        self._take(result.scheme)
        self._method.value = next((name for name in result.trials if name in OTHERS), self._method.value)

    def _take(self, scheme: Scheme) -> None:
        group_sizes(self._group, self._study, scheme.group_size or "channel")
        self._bits.value, self._symmetric.value = scheme.bits, scheme.symmetric

    def _draw(self) -> None:
        self._show_calls(self._wanted())
        self._board.draw(self._shown, awaited=self._busy)


def _answer(layer: Microscope) -> str:
    errors = {name: trial.output_error for name, trial in layer.trials.items()}
    best, *rest = sorted(errors, key=errors.__getitem__)
    title = {name: " + ".join(map(method_title, name.split("+"))) for name in errors}
    words = f"{title[best]} does best here: it leaves this layer's output {errors[best]:.1%} off"
    return markup.answer(words + (f", and {title[rest[-1]]} {errors[rest[-1]]:.1%}." if rest else "."))


def _notes(layer: Microscope) -> str:
    return markup.hint(layer.table().notes[0]) + markup.hint(_GUIDE) + markup.notices(layer.notices)
