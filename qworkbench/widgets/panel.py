"""What every step shares: a heading, work done in the background, errors in place, and the Python shown.

A panel's controls only queue work on the study. `_refresh` then draws whatever the study holds, so a change
looks the same whether a click or a cell made it.
"""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import ipywidgets as widgets

from qworkbench.core.errors import Cancelled, QWorkbenchWarning, SettingError
from qworkbench.core.progress import OnProgress
from qworkbench.measures.common.measure import MEASURES
from qworkbench.study import Study
from qworkbench.widgets import markup
from qworkbench.widgets.calls import Call, call
from qworkbench.widgets.code_box import CodeBox
from qworkbench.widgets.controls import Action, button, descendants, discard, inputs, show, styled
from qworkbench.widgets.frame import DRAWING, Frame
from qworkbench.widgets.picker import VariantPicker
from qworkbench.widgets.script import Needs, head_of
from qworkbench.widgets.small_machines import fit_defaults, make_room
from qworkbench.widgets.status import Status
from qworkbench.widgets.worker import WORKER, Task, Work

__all__ = ["VIEWED", "Call", "InnerPanel", "Panel", "StudyPanel", "call"]

# Panels show each result's notices in place, so the warnings that repeat them would only be noise.
warnings.filterwarnings("ignore", category=QWorkbenchWarning, module=r"qworkbench\.widgets\.")

VIEWED: set[str] = set()  # the measures that have a panel of their own


class Panel(Frame):
    _step = ""  # its name in the workbench's navigation
    _title: str
    _lead: str
    _follows_views = False  # a slider announces many results a second, and most panels show none of them
    _measures: tuple[str, ...] = ()  # those whose results it shows
    _converses = False  # whether its work goes on from what the models have cached
    _counts_units = True  # whether its progress reads "3 of 30 blocks", or just "10%"
    _needs: Needs = "variants"  # what its Python needs to have been made before it

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        VIEWED.update(cls._measures)

    def __init__(self, study: Study | None) -> None:
        if study is not None and not isinstance(study, Study):
            raise SettingError(f"A {type(study).__name__} is not a study.", "Make one with qw.Study(model).")
        super().__init__(study)
        self._tasks: list[Task] = []
        self._unsubscribe: Callable[[], None] = lambda: None
        self._on_change: Callable[[], None] = lambda: None  # the workbench listens here
        self._deaf = True  # until `_lay_out`, since the controls are still being made
        self._redraw = self._guarded(lambda: None)
        self._working_thread: int | None = None
        self._status = Status(self._guarded(self._ask_to_stop), self._guarded)
        self._python = CodeBox("The same in Python")

    # What a step fills in

    def _refresh(self) -> None:
        """Draw the study's state. This follows every click, every change and the end of every task."""
        raise NotImplementedError

    @classmethod
    def _has_result(cls, study: Study) -> bool:
        """Whether the study holds what this step makes. The workbench asks before the step has a panel."""
        return any(map(study.results.latest, cls._measures))

    def _is_done(self) -> bool:
        """Whether the workbench ticks this step off."""
        return self._study is not None and self._has_result(self._study)

    def _hear(self, change: str) -> None:
        """The study announced a change."""

    def _on_shown(self) -> None:
        """The workbench turned to this step."""

    def _on_progress(self, task: Task) -> None:
        """A task has got further. This comes ten times a second at most."""

    def _on_end(self, task: Task) -> None:
        """A task finished, failed or was stopped."""

    # What a step uses

    def _lay_out(self, *body: widgets.Widget) -> None:
        heading = widgets.HTML(markup.text(self._title, "title") + markup.prose(self._lead, "lead"))
        show(styled(heading, "heading"), self._title)
        self._fill(heading, *body, self._python)
        self._deaf = False
        with DRAWING:
            fit_defaults(self, self._step)
            self._watch(self._study)
            for picker in list(descendants(self)):
                if isinstance(picker, VariantPicker):
                    picker.on_change()  # it has only now been filled, and the Python on show depends on it

    def _watch(self, study: Study | None) -> None:
        self._unsubscribe()
        self._study = study
        if study is not None:
            hear = self._guarded(self._hear)
            self._unsubscribe = study.subscribe(
                lambda change: hear(change) if self._follows_views or not _is_live(change) else None
            )
        self._redraw()

    def _guarded(self, action: Callable[..., None]) -> Callable[..., None]:
        """Wrap a callback, so that the panel refreshes after it and shows anything that it raises."""

        def guarded(*arguments: Any) -> None:
            with DRAWING:
                if self._closed or self._deaf:
                    return
                self._attempt(action, *arguments)
                with self._quietly():
                    self._attempt(self._refresh)
                self._attempt(self._keep_true)
                self._attempt(self._on_change)

        return guarded

    def _keep_true(self) -> None:
        """A message or a question is about the controls and the study as they were, and goes when either changes."""
        study, situation = self._study, [control.value for control in inputs(self)]
        if study is not None:
            situation += [[(name, each.id) for name, each in study.variants.items()], id(study.calibration)]
        self._status.keep_while(situation)
        if self._python in self.children:
            self._python.head = head_of(study, self._needs)

    def _confirm(self, question: str, yes: str, action: Action) -> None:
        """Ask before an action that would discard work."""
        self._status.ask(question, yes, action)

    def _button(self, label: str, tooltip: str, action: Callable[[], None], *styles: str) -> widgets.Button:
        return button(label, tooltip, self._guarded(action), *styles)

    @contextmanager
    def _quietly(self) -> Iterator[None]:
        """Set controls without that counting as a click."""
        was, self._deaf = self._deaf, True
        try:
            yield
        finally:
            self._deaf = was

    def _run(self, label: str, work: Work, *, stoppable: bool = True, timed: bool = True) -> None:
        """Queue work. Without `timed`, the status shows neither a fraction nor the time left."""

        def update(task: Task) -> None:
            with DRAWING:
                if not self._closed:
                    self._status.follow(task, stoppable=stoppable, timed=timed, in_units=self._counts_units)
                    self._on_progress(task)

        def with_room(progress: OnProgress) -> Iterator[None] | None:
            make_room(None if self._converses else self._study)
            self._working_thread = threading.get_ident()
            try:
                return work(progress)
            finally:
                self._working_thread = None

        task = Task(label, with_room, update, self._guarded(self._end))
        if not self._tasks:
            self._status.follow(task, stoppable=stoppable, timed=timed)
        self._tasks.append(task)
        WORKER.submit(task)

    def _show_python(self, *lines: str) -> None:
        self._python.lines = "\n".join(lines)

    @property
    def _busy(self) -> bool:
        return bool(self._tasks)

    @property
    def _has_unfinished_work(self) -> bool:
        """Whether closing it would cut something off."""
        return self._busy

    @property
    def _is_own_change(self) -> bool:
        """In `_hear`: whether this panel's work made the change, and not a cell or another panel."""
        return self._working_thread == threading.get_ident()

    def _ask_to_stop(self) -> None:
        """A measure keeps what it has found. A variant that is half made cannot be kept."""
        event = self._tasks[0].progress if self._tasks else None
        if event and event.task == "Quantizing" and event.done >= 1:
            self._confirm("Stopping discards what has been made so far.", "Yes, stop", self._stop_tasks)
        else:
            self._stop_tasks()

    def _stop_tasks(self) -> None:
        for task in list(self._tasks):
            self._status.follow(task, stoppable=False, timed=False)
            WORKER.stop(task)

    def _end(self, task: Task) -> None:
        self._tasks.remove(task)
        self._status.withdraw()
        if isinstance(task.error, Cancelled):
            self._status.say(markup.notices([f"{task.label} was stopped."], "plain"))
        else:
            self._status.say(markup.error(task.error) if task.error else "")
        self._on_end(task)

    def _attempt(self, action: Callable[..., None], *arguments: Any) -> None:
        try:
            action(*arguments)
        except Exception as error:
            self._status.say(markup.error(error))

    def _release(self) -> None:
        self._unsubscribe()
        self._stop_tasks()
        discard(self._python, self._status)  # which a panel need not have laid out


class StudyPanel(Panel):
    """A step that needs a model, and keeps to one study for life."""

    _study: Study

    def __init__(self, study: Study) -> None:
        if study is None:
            raise SettingError(
                f"{type(self).__name__} needs a study.",
                "Load a model in the workbench first, or make one with qw.Study(model).",
            )
        super().__init__(study)

    def _latest(self, measure: str) -> Any:
        return self._study.results.latest(measure)

    def _submit(self, label: str, *calls: Call, **options: bool) -> None:
        """Queue calls on the study. The options are those of `_run`."""

        def work(progress: OnProgress) -> None:
            for each in calls:
                each.on(self._study, progress)

        self._run(label, work, **options)


class InnerPanel(StudyPanel):
    """A part of a step that has work, and so a status, of its own. Its Python shows in the step's box."""

    _needs = "nothing"

    def __init__(self, study: Study, show_python: Callable[[str], None]) -> None:
        super().__init__(study)
        self._outer_python = show_python
        styled(self, "inner", "tight")
        show(self._python, False)

    def _show_python(self, *lines: str) -> None:
        self._outer_python("\n".join(lines))


def _is_live(change: str) -> bool:
    return change == "selection" or (change in MEASURES and MEASURES[change].live)
