"""The views that find out why, one at a time. Each is made when it is first opened."""

from functools import partial

import ipywidgets as widgets

from qworkbench.study import Study
from qworkbench.widgets import markup
from qworkbench.widgets.controls import column, row, set_style, show, styled
from qworkbench.widgets.panel import StudyPanel
from qworkbench.widgets.views.arena import ArenaPanel
from qworkbench.widgets.views.budget import BudgetPanel
from qworkbench.widgets.views.calibration import CalibrationCurvePanel
from qworkbench.widgets.views.gptq import GptqPanel
from qworkbench.widgets.views.measure import MeasurePanel, without_a_view
from qworkbench.widgets.views.microscope import MicroscopePanel
from qworkbench.widgets.views.playground import PlaygroundPanel
from qworkbench.widgets.views.sensitivity import SensitivityPanel
from qworkbench.widgets.views.tokens import TokensPanel
from qworkbench.widgets.views.view import View

# From the easiest to the deepest.
VIEWS: tuple[type[View], ...] = (
    PlaygroundPanel,
    ArenaPanel,
    TokensPanel,
    SensitivityPanel,
    BudgetPanel,
    CalibrationCurvePanel,
    MicroscopePanel,
    GptqPanel,
    MeasurePanel,
)


class DiagnosePanel(StudyPanel):
    """All the views, over one selection of a variant, a layer and a token."""

    _step = "Diagnose"
    _title = "See why"
    _lead = ""
    _needs = "nothing"

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self._views: dict[type[View], View] = {}
        self._current = TokensPanel if TokensPanel._has_result(study) else VIEWS[0]
        self._chips = {
            view: self._button(view._step, view._title, partial(self._turn_to, view), "chip") for view in VIEWS
        }
        self._pages = column()
        show(self._python, False)  # each view shows its own
        ends = [widgets.HTML(markup.hint(words)) for words in ("easiest", "deepest")]
        *ordered, more = self._chips.values()
        self._lay_out(styled(row(ends[0], *ordered, ends[1], more), "tight", "views"), self._status, self._pages)
        styled(self, "untitled")  # each view has a heading of its own
        self._guarded(self._on_shown)()

    @property
    def _busy(self) -> bool:
        return any(view._busy for view in self._views.values())

    def _hear(self, change: str) -> None:
        if change == "tokens" and self.layout.display == "none":  # as from the Scorecard, which sends people here
            self._current = TokensPanel

    def _on_shown(self) -> None:
        show(self, True)
        self._turn_to(self._current)

    def _turn_to(self, kind: type[View]) -> None:
        self._current = kind
        if kind not in self._views:
            view = self._views[kind] = kind(self._study)
            view._in_sight = lambda: self._current is kind and self.layout.display != "none"
            view._on_change = self._redraw
            self._pages.children += (view,)
        view = self._views[kind]
        view._guarded(view._on_shown)()

    @classmethod
    def _has_result(cls, study: Study) -> bool:
        return any(view._has_result(study) for view in VIEWS)

    def _refresh(self) -> None:
        for kind, chip in self._chips.items():
            set_style(chip, "current", kind is self._current)
        show(self._chips[MeasurePanel], without_a_view())
        for kind, view in self._views.items():
            show(view, kind is self._current)
