"""The strip that has a workbench's study saved as it goes. It shows only to ask for room, or to resume a job."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import ipywidgets as widgets

from qworkbench.core.errors import Cancelled
from qworkbench.core.progress import OnProgress, Progress
from qworkbench.study import Study
from qworkbench.study.autosave import Autosave
from qworkbench.study.recent import RecentStudy, serves_visitors
from qworkbench.widgets import markup
from qworkbench.widgets.controls import column, row, show, styled
from qworkbench.widgets.frame import DRAWING
from qworkbench.widgets.recent import BarePanel, StudyList
from qworkbench.widgets.visitor import Visitor
from qworkbench.widgets.worker import Task

RESUMING = "Resuming"


class AutosaveBar(BarePanel):
    _title = "Autosave"
    _converses = True  # its work leaves the models' caches alone

    def __init__(self) -> None:
        super().__init__(None)
        self._autosave: Autosave | None = None
        self._dismissed = False
        self._inherited: set[str] = set()  # the jobs that came with the study or have failed, which no other panel runs
        self._problem, self._paused = widgets.HTML(), widgets.HTML()
        self._others = StudyList(self._button, self._delete)
        self._anyway = self._button("Save it anyway", "Let this one study pass the limit", self._pass_limit)
        again = self._button("Try again", "Save it now, if there is room", self._try_again)
        later = self._button("Not now", "Go on without saving, until there is room", self._dismiss)
        self._question = styled(column(self._problem, self._others, row(self._anyway, again, later)), "tight")
        self._go = self._button("Resume the run", "Go on from its last finished block", self._resume, "primary")
        self._drop = self._button("Discard the run", "Delete its finished blocks", self._discard)
        self._jobs = styled(row(styled(self._paused, "grow"), self._go, self._drop), "tight")
        self._lay_out(Visitor(self._guarded(self._write)), self._question, self._status, self._jobs)
        styled(self, "autosave")

    def follow(self, study: Study | None) -> None:
        """Save this study as it goes, and resume the jobs that it had begun. The one before is let go."""
        with DRAWING:
            if study is self._study:
                return
            self._let_go()
            self._inherited = set(study.unfinished if study else ())
            self._watch(study)
            if study is not None:
                self._guarded(self._start)(study)

    def _start(self, study: Study) -> None:
        self._autosave = study.autosave(now=False)
        self._autosave.listeners.append(self._redraw)
        if study.unsaved:
            self._write()
        if self._inherited and self._autosave.reopened:
            self._resume()
        self._autosave.reopened = False

    def _write(self) -> None:
        if (autosave := self._autosave) and (study := self._study) and (study.unsaved or autosave.problem):

            def work(progress: OnProgress) -> None:
                with study.lock:
                    autosave.write()

            self._run("Saving the study", work, stoppable=False, timed=False)

    def _try_again(self) -> None:
        if self._study and self._autosave:  # a study that was deleted gets a new folder
            self._autosave.listeners.remove(self._redraw)
            self._start(self._study)

    def _delete(self, other: RecentStudy) -> None:
        self._run("Deleting", lambda _: other.delete(), stoppable=False)
        self._write()

    def _pass_limit(self) -> None:
        if self._autosave and not serves_visitors():
            self._autosave.unlimited = True
            self._write()

    def _dismiss(self) -> None:
        self._dismissed = True

    def _resume(self) -> None:
        if (study := self._study) is None:
            return
        names = set(self._inherited)

        def work(progress: OnProgress) -> Iterator[None]:
            for job in (job for job in study.resume() if job.name in names):

                def report(event: Progress, name: str = job.name) -> None:
                    with suppress(Cancelled):  # Stop waits for the end of the block, so that nothing is lost
                        progress(Progress(f"{RESUMING} {name}", event.done, event.total, event.unit))

                while job.step(progress=report):
                    yield

        self._run(RESUMING, work)

    def _discard(self) -> None:
        if study := self._study:
            names = set(self._inherited)
            discard = partial(self._run, "Discarding", lambda _: study.discard_unfinished(*names), stoppable=False)
            self._confirm("Its finished blocks cannot be brought back.", "Yes, discard", discard)

    def _on_end(self, task: Task) -> None:
        if isinstance(task.error, Cancelled):
            self._status.say("")

    def _refresh(self) -> None:
        problem = self._autosave and self._autosave.problem
        self._dismissed = self._dismissed and bool(problem)
        show(self._question, asking := bool(problem) and not self._dismissed)
        if self._autosave and problem and asking:
            self._problem.value = markup.error(problem)
            self._others.draw([each for each in Study.recent() if each.folder != self._autosave.folder], self._busy)
            show(self._anyway, self._autosave.at_limit and not serves_visitors())

        if study := self._study:
            self._inherited = {*self._inherited, *study.halted} & {*study.unfinished}
        self._paused.value = markup.notices([f"{', '.join(sorted(self._inherited))} is not finished."], "plain")
        show(self._jobs, self._inherited and not self._busy)

    def _let_go(self) -> None:
        self._stop_tasks()
        if self._autosave:
            self._autosave.listeners.remove(self._redraw)
        self._autosave = None

    def _release(self) -> None:
        super()._release()
        self._let_go()
