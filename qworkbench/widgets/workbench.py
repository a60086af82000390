"""The guided path: the nine steps, one at a time, over one study."""

from functools import partial

import ipywidgets as widgets

from qworkbench.study import Study
from qworkbench.widgets import markup
from qworkbench.widgets.anchor import Anchor
from qworkbench.widgets.calibrate import CalibratePanel
from qworkbench.widgets.chat import ChatPanel
from qworkbench.widgets.controls import button, column, replace_children, row, set_style, show, styled
from qworkbench.widgets.diagnose import DiagnosePanel
from qworkbench.widgets.errors import ErrorsPanel
from qworkbench.widgets.frame import DRAWING, Frame
from qworkbench.widgets.model import ModelPanel
from qworkbench.widgets.panel import Panel
from qworkbench.widgets.perplexity import PerplexityPanel
from qworkbench.widgets.quantize import QuantizePanel
from qworkbench.widgets.save import SavePanel
from qworkbench.widgets.sizing import describe_limits
from qworkbench.widgets.speed import SpeedPanel

STEPS: tuple[type[Panel], ...] = (
    ModelPanel,
    CalibratePanel,
    QuantizePanel,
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
        self._current = 0
        self._limits = describe_limits()
        self._subject = widgets.HTML()
        self._top = Anchor()
        self._tabs = [
            button(step._step, step._title, partial(self._turn_to, index), "step") for index, step in enumerate(STEPS)
        ]
        self._pages = styled(column(self._chooser), "pages")
        self._back = button("Back", "Go to the step before", lambda: self._move(-1))
        self._next = button("Next", "Go to the next step", lambda: self._move(1), "next")
        brand = widgets.HTML(markup.text("qworkbench", "brand"))
        self._fill(
            styled(row(brand, self._subject, self._top), "masthead"),
            styled(row(*self._tabs), "steps"),
            self._pages,
            styled(row(self._back, self._next), "footer"),
        )
        styled(self, "workbench")
        with DRAWING:
            self._chooser._on_change = self._refresh
            self._refresh()
            self._turn_to(STEPS.index(_first_step(study)))

    def _move(self, steps: int) -> None:
        self._turn_to(self._current + steps)
        self._top.reveal()

    def _turn_to(self, index: int) -> None:
        with DRAWING:
            if 0 <= index < len(self._pages.children):
                self._current = index
                panel = self._pages.children[index]
                panel._guarded(panel._on_shown)()
                self._refresh()

    def _refresh(self) -> None:
        if self._chooser.study is not self._study:
            self._adopt(self._chooser.study)
        panels = self._pages.children
        for index, tab in enumerate(self._tabs):
            tab.disabled = index >= len(panels)
            set_style(tab, "current", index == self._current)
            if not tab.disabled:
                set_style(tab, "done", panels[index]._is_done())
                set_style(tab, "busy", panels[index]._busy)
                show(panels[index], index == self._current)

        following = self._current + 1
        show(self._back, self._current > 0)
        show(self._next, following < len(STEPS))
        if following < len(STEPS):
            self._next.description = f"Next: {STEPS[following]._step}"
            self._next.disabled = following >= len(panels)
            set_style(self._next, "primary", panels[self._current]._is_done())
        self._subject.value = self._describe()

    def _adopt(self, study: Study | None) -> None:
        """A new model gets new panels, so nothing of the last one lingers."""
        self._study = study
        panels = [step(study) for step in STEPS[1:]]
        for panel in panels:
            show(panel, False)
        replace_children(self._pages, [self._chooser, *panels])
        for panel in panels:
            panel._on_change = self._refresh

    def _describe(self) -> str:
        if self._study is None:
            return self._limits + markup.hint("Quantize a language model, and see what that did to it.")
        summary = self._study.summary
        facts = (summary.name, summary.device, markup.count(len(self._study.variants), "variant"))
        return "".join(map(markup.badge, facts)) + self._limits


def _first_step(study: Study | None) -> type[Panel]:
    """A study that has results opens on them, and any other on the first thing that it lacks."""
    if study is None:
        return ModelPanel
    if study._latest.get("layer_errors"):
        return ErrorsPanel
    return CalibratePanel if study.calibration is None else QuantizePanel
