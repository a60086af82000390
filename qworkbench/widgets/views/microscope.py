"""Why does this layer suffer, and why do some methods do better on it?"""

import ipywidgets as widgets

from qworkbench.measures.microscope import Microscope
from qworkbench.study import Study
from qworkbench.widgets import markup
from qworkbench.widgets.controls import field, row, styled
from qworkbench.widgets.figure import Board
from qworkbench.widgets.panel import Call
from qworkbench.widgets.views.view import View, bits_field, group_field, group_sizes

ALWAYS = ("rtn", "awq", "gptq")
OTHERS = ("clip", "hqq", "clip+gptq", "awq+gptq", "clip+gptq+descent")
_GUIDE = (
    "Output maps are outputs by held-out tokens. GPTQ moves the weights further, in directions that the inputs "
    "seldom take."
)


class MicroscopePanel(View):
    """Quantizes the selected layer by itself, with each method's errors on one colour scale."""

    _step = "Microscope"
    _measures = ("microscope",)
    _adopts = True
    _title = "Look inside a layer"
    _lead = "Its inputs are read once. After that, any change is solved again at once."

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        changed = self._redraw
        self._bits, self._group = bits_field(changed), group_field(changed)
        self._method = field(widgets.Dropdown, "Method", f"To try beside {', '.join(ALWAYS)}", changed, options=OTHERS)
        self._symmetric = field(
            widgets.Checkbox, "Symmetric", "Otherwise the grid has a zero point", changed, value=True
        )
        self._board = Board("Reading this layer's inputs…", describe=_notes)
        self._lay_out(
            row(self._menu("layer"), self._bits, self._group, styled(self._method, "narrow"), self._symmetric),
            styled(row(styled(self._status, "grow")), "steady"),
            self._board,
        )

    def _wanted(self) -> Call:
        group_sizes(self._group, self._study)
        settings = {"bits": self._bits.value, "group_size": self._group.value, "symmetric": self._symmetric.value}
        return Call(
            "microscope", (self._study.selection.layer,), {"methods": [*ALWAYS, self._method.value], **settings}
        )

    def _adopt(self, result: Microscope) -> None:
        group_sizes(self._group, self._study, result.scheme.group_size or "channel")
        self._bits.value, self._symmetric.value = result.scheme.bits, result.scheme.symmetric
        self._method.value = next((name for name in result.trials if name in OTHERS), self._method.value)

    def _draw(self) -> None:
        self._board.draw(self._latest("microscope"))


def _notes(layer: Microscope) -> str:
    return markup.hint(layer.table().notes[0]) + markup.hint(_GUIDE) + markup.notices(layer.notices)
