"""The steps, one at a time, over one study. Each is made when it is first opened."""

from functools import partial

import ipywidgets as widgets

from qworkbench.study import Study
from qworkbench.widgets import markup
from qworkbench.widgets.anchor import Anchor
from qworkbench.widgets.autosave import AutosaveBar
from qworkbench.widgets.calibrate import CalibratePanel
from qworkbench.widgets.chat import ChatPanel
from qworkbench.widgets.controls import button, column, replace_children, row, set_style, show, styled
from qworkbench.widgets.diagnose import DiagnosePanel
from qworkbench.widgets.errors import ErrorsPanel
from qworkbench.widgets.frame import DRAWING, Frame
from qworkbench.widgets.goal import GoalPanel
from qworkbench.widgets.model import ModelPanel
from qworkbench.widgets.panel import Panel
from qworkbench.widgets.perplexity import PerplexityPanel
from qworkbench.widgets.quantize import QuantizePanel
from qworkbench.widgets.save import SavePanel
from qworkbench.widgets.scorecard import ScorecardPanel
from qworkbench.widgets.small_machines import describe_limits
from qworkbench.widgets.speed import SpeedPanel

# The first two are all that it takes to get a file. The rest are for exploring.
STEPS: tuple[type[Panel], ...] = (
    ModelPanel,
    GoalPanel,
    CalibratePanel,
    QuantizePanel,
    ScorecardPanel,
    ErrorsPanel,
    PerplexityPanel,
    ChatPanel,
    DiagnosePanel,
    SpeedPanel,
    SavePanel,
)


class Workbench(Frame):
    """The whole guided interface. Give it a study, or choose a model in its first step.

    Cells reach the same study as `workbench.study`, and whatever they do to it shows here.
    """

    def __init__(self, study: Study | None = None) -> None:
        self._chooser = ModelPanel(study)
        super().__init__(None)
        self._panels: dict[type[Panel], Panel] = {ModelPanel: self._chooser}
        self._current = STEPS[0]
        self._subject = styled(widgets.HTML(), "subject")
        self._top, self._autosave = Anchor(), AutosaveBar()
        self._tabs = {step: button(step._step, step._title, partial(self._turn_to, step), "step") for step in STEPS}
        styled(self._tabs[CalibratePanel], "apart")
        self._pages = styled(column(self._chooser), "pages")
        self._back = button("Back", "Go to the step before", lambda: self._move(-1))
        self._next = button("Next", "Go to the next step", lambda: self._move(1), "next")
        brand = widgets.HTML(markup.text("qworkbench", "brand"))
        self._fill(
            styled(row(brand, *self._tabs.values(), self._top), "steps"),
            self._autosave,
            styled(column(self._subject, self._pages), "body"),
            styled(row(self._back, widgets.HTML(describe_limits()), self._next), "footer"),
        )
        styled(self, "workbench")
        with DRAWING:
            self._chooser._on_change = self._refresh
            self._chooser._others_at_work = self._is_at_work
            self._refresh()

    def _is_at_work(self) -> bool:
        return any(panel._has_unfinished_work for panel in (self._autosave, *self._panels.values()))

    def _move(self, steps: int) -> None:
        if 0 <= (index := STEPS.index(self._current) + steps) < len(STEPS):
            self._turn_to(STEPS[index])
            self._top.reveal()

    def _turn_to(self, step: type[Panel]) -> None:
        with DRAWING:
            if step not in self._panels:
                panel = self._panels[step] = step(self._study)
                panel._on_change = self._refresh
                self._pages.children += (panel,)
            self._current, panel = step, self._panels[step]
            panel._guarded(panel._on_shown)()
            self._refresh()

    def _refresh(self) -> None:
        if self._chooser.study is not self._study:
            self._adopt(self._chooser.study)
        for step, tab in self._tabs.items():
            tab.disabled = self._study is None and step is not ModelPanel
            set_style(tab, "current", step is self._current)
            set_style(tab, "done", self._is_done(step))
            set_style(tab, "busy", step in self._panels and self._panels[step]._busy)
        for step, panel in self._panels.items():
            show(panel, step is self._current)

        following = STEPS[STEPS.index(self._current) + 1 :]
        show(self._back, self._current is not ModelPanel)
        show(self._next, following)
        if following:
            self._next.description = f"Next: {following[0]._step}"
            self._next.disabled = self._study is None
        self._autosave._redraw()  # a job that fails changes nothing in the study
        self._subject.value = self._describe()
        show(self._subject, self._study and self._current is not DiagnosePanel)  # whose views take that line

    def _is_done(self, step: type[Panel]) -> bool:
        if step in self._panels:
            return self._panels[step]._is_done()
        return self._study is not None and step._has_result(self._study)

    def _adopt(self, study: Study | None) -> None:
        """A new model gets new panels, so nothing of the last one lingers."""
        self._study, self._panels, self._current = study, {ModelPanel: self._chooser}, ModelPanel
        replace_children(self._pages, [self._chooser])
        self._autosave.follow(study)
        self._turn_to(_first_step(study))

    def _describe(self) -> str:
        if self._study is None:
            return ""
        summary = self._study.summary
        variants = 0 if self._current is GoalPanel else len(self._study.variants)  # a word that the goal does without
        facts = [summary.name.rstrip("/").rpartition("/")[2], summary.device]
        return markup.text(" · ".join(facts + [markup.count(variants, "variant")] * bool(variants)), "hint")


def _first_step(study: Study | None) -> type[Panel]:
    """A study opens on its results, or else where it was left. A new one opens on the goal."""
    if study is None:
        return ModelPanel
    steps = (GoalPanel, ScorecardPanel, ErrorsPanel, QuantizePanel)
    return next((step for step in steps if step._has_result(study)), QuantizePanel if study.calibration else GoalPanel)
