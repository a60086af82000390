"""The studies that were saved as they went: go on with one, or delete it."""

import time
from collections.abc import Callable
from functools import partial

import ipywidgets as widgets

from qworkbench.core.display import size
from qworkbench.core.errors import CheckpointError, ModelError
from qworkbench.core.progress import OnProgress
from qworkbench.study import Study
from qworkbench.study.recent import RecentStudy, limit
from qworkbench.widgets import markup
from qworkbench.widgets.controls import column, field, replace_children, row, show, styled
from qworkbench.widgets.panel import Panel
from qworkbench.widgets.visitor import Visitor
from qworkbench.widgets.worker import Task

SHOWN_AT_FIRST = 3


class StudyList(widgets.Box):
    """A row for each study. `button` is its panel's. Without `on_open`, they can only be deleted."""

    def __init__(
        self,
        button: Callable[..., widgets.Button],
        on_delete: Callable[[RecentStudy], None],
        on_open: Callable[[RecentStudy], None] | None = None,
    ) -> None:
        super().__init__()
        styled(self, "column", "tight")
        self._button, self._on_delete, self._on_open = button, on_delete, on_open
        self._doomed: RecentStudy | None = None  # the one whose deletion waits for a yes
        self._all = False
        self._drawn: object = None

    def draw(self, studies: list[RecentStudy], busy: bool) -> None:
        if (state := (studies, busy, self._doomed, self._all)) == self._drawn:
            return
        self._drawn, shown = state, studies if self._all else studies[:SHOWN_AT_FIRST]
        rows = [self._row(study, study is studies[0], busy) for study in shown]
        if older := len(studies) - len(shown):
            rows.append(row(self._button(f"Show {older} more", "List all your saved studies", self._show_all, "chip")))
        replace_children(self, rows)

    def _row(self, study: RecentStudy, is_first: bool, busy: bool) -> widgets.Box:
        if self._doomed and self._doomed.folder == study.folder:
            buttons = [
                self._button("Delete for good", "It cannot be brought back", partial(self._delete, study), "danger"),
                self._button("Keep it", "Delete nothing", partial(self._ask, None)),
            ]
        else:
            buttons = [self._button("Delete", "Free the room that it takes", partial(self._ask, study))]
            if self._on_open and study.model:
                tip, styles = "Open it, and resume any job that it had begun", ["primary"] * is_first
                buttons.insert(0, self._button("Go on", tip, partial(self._on_open, study), *styles))
        for each in buttons:
            each.disabled = busy
        return styled(row(styled(widgets.HTML(_describe(study)), "grow"), *buttons), "tight", "recent")

    def _ask(self, study: RecentStudy | None) -> None:
        self._doomed = study

    def _delete(self, study: RecentStudy) -> None:
        self._doomed = None
        self._on_delete(study)

    def _show_all(self) -> None:
        self._all = True


class BarePanel(Panel):
    """A part of the workbench's frame. It has no heading, and shows no Python."""

    def _lay_out(self, *body: widgets.Widget) -> None:
        self._fill(*body)
        styled(self, "tight")
        self._deaf = False
        self._redraw()


class RecentPanel(BarePanel):
    """Lists this user's saved studies, and is hidden while there are none. `on_open` gets the one that is opened."""

    _title = "Recent studies"

    def __init__(self, on_open: Callable[[Study], None] | None = None) -> None:
        super().__init__(None)
        self._on_open = on_open
        self._opening: RecentStudy | None = None
        self._heading = widgets.HTML()
        self._list = StudyList(self._button, self._delete, self._open)
        self._place = field(widgets.Text, "Where its model is now", "A hub id or a folder. Leave it empty if as before")
        self._trust = field(
            widgets.Checkbox,
            "Run its model's own code",
            "Some models ship Python, which then runs with your permissions. Allow only what you trust.",
        )
        self._remedies = row(styled(self._place, "grow"), self._trust)
        show(self._remedies, False)
        self._body = styled(column(self._heading, self._list, self._status, self._remedies), "tight")
        self._lay_out(Visitor(self._redraw), self._body)

    def _open(self, saved: RecentStudy) -> None:
        if self._busy:
            return
        if self._opening is None or saved.folder != self._opening.folder:  # consent is for one model
            self._place.value, self._trust.value = "", False
        self._opening, options = saved, {"model": self._place.value.strip() or None}
        trust = self._trust.value

        def work(progress: OnProgress) -> None:
            study = saved.open(**options, trust_remote_code=trust, progress=progress)
            study.structure  # noqa: B018  (found here, so that no click has to wait for it)
            self._guarded(self._adopt)(study)

        self._run(f"Opening the study of {saved.model}", work)

    def _adopt(self, study: Study) -> None:
        """A study that is handed on is not held here, or its memory and its folder would never be let go."""
        if self._on_open:
            self._on_open(study)
        else:
            self._study = study

    def _delete(self, saved: RecentStudy) -> None:
        self._opening = None
        self._run("Deleting", lambda _: saved.delete(), stoppable=False)

    def _on_end(self, task: Task) -> None:
        is_moved = isinstance(task.error, CheckpointError) and "model=" in task.error.remedy
        show(self._remedies, self._opening and (is_moved or isinstance(task.error, ModelError)))
        if is_moved and isinstance(task.error, CheckpointError):
            remedy = "Say below where it is now, and press Go on again."
            self._status.say(markup.error(CheckpointError(task.error.cause, remedy)))

    def _refresh(self) -> None:
        studies = Study.recent()
        taken = f"They are saved as you work, and take {size(sum(each.bytes for each in studies))} of {size(limit())}."
        self._heading.value = markup.text("Go on with an earlier study", "label") + markup.hint(taken)
        self._list.draw(studies, self._busy)
        show(self, studies)


def _describe(study: RecentStudy) -> str:
    held = [*study.variants, *(f"{name} (unfinished)" for name in study.unfinished)]
    facts = [_ago(study.time), size(study.bytes), ", ".join(held) or "no variants"]
    return markup.badge(study.model or "A damaged study") + markup.hint(" · ".join(facts))


def _ago(then: float) -> str:
    """The kernel's time zone need not be the user's."""
    seconds = time.time() - then
    return f"{markup.duration(seconds) if seconds < 2 * 86400 else f'{seconds // 86400:.0f} days'} ago"
