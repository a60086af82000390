"""Under the save step: keep the whole study, write it up, or export its figures and votes."""

from collections.abc import Callable
from pathlib import Path

import ipywidgets as widgets

from qworkbench.core.errors import SettingError
from qworkbench.core.progress import OnProgress
from qworkbench.measures.common.measure import MEASURES
from qworkbench.study import Study
from qworkbench.widgets import markup
from qworkbench.widgets.controls import field, offer, row, styled
from qworkbench.widgets.panel import InnerPanel, call
from qworkbench.widgets.worker import Task


class Keep(InnerPanel):
    _follows_views = True
    _title = "The whole study"
    _lead = "To open it again, give its folder in the Model step."

    def __init__(self, study: Study, show_python: Callable[[str], None]) -> None:
        super().__init__(study, show_python)
        self._written: Path | None = None
        self._name = field(
            widgets.Text,
            "Study name",
            "A path where the kernel runs, to which each kind of file adds its ending",
            value="my-study",
        )
        self._overwrite = field(widgets.Checkbox, "Replace older files", "Those of these names, from an earlier save")
        self._table = field(widgets.Dropdown, "Table", "The latest result of this kind")
        self._buttons = [
            self._button("Save study", "Its variants, calibration, results and votes", self._save),
            self._button("Write report", "One HTML file that needs no network", self._report),
            self._button("Export votes", "As JSON Lines, in FastChat's form", self._export_votes),
            self._button("Export CSV", "All of this table's figures", self._export_table),
        ]
        self._lay_out(
            row(styled(self._name, "grow"), self._overwrite),
            row(*self._buttons[:3], styled(self._table, "medium", "right"), self._buttons[3]),
            self._status,
        )

    def _save(self) -> None:
        self._write("study.save", self._study.save, "")

    def _report(self) -> None:
        self._write("study.report", self._study.report, ".html")

    def _export_votes(self) -> None:
        self._write("study.arena.export", self._study.arena.export, "-votes.jsonl")

    def _export_table(self) -> None:
        kind = self._table.value
        self._write(f"study.results.latest({kind!r}).to_csv", self._study.results.latest(kind).to_csv, f"-{kind}.csv")

    def _write(self, as_python: str, write: Callable[..., Path], ending: str) -> None:
        if not (name := self._name.value.strip().rstrip("/")):
            raise SettingError("The study has no name.", "Type one, such as my-study.")
        path, overwrite = name + ending, self._overwrite.value

        def work(progress: OnProgress) -> None:
            self._written = write(path, overwrite=overwrite)

        self._show_python(call(as_python, path, overwrite=overwrite or None))
        self._run(f"Writing {path}", work, stoppable=False)

    def _on_end(self, task: Task) -> None:
        if task.error is None and self._written:
            self._status.say(markup.notices([f"Written: {self._written.resolve()}"], "good"))

    def _refresh(self) -> None:
        votes = self._study.arena.votes
        kinds = self._study.results.overview()
        offer(self._table, [(MEASURES[kind].title, kind) for kind in kinds])
        for each, possible in zip(self._buttons, (True, True, votes, kinds), strict=True):
            each.disabled = self._busy or not possible
