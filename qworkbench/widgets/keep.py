"""Under the save step: the whole study, its report, its tables and its votes, as downloads or on the kernel's disk."""

from collections.abc import Callable
from pathlib import Path

import ipywidgets as widgets

from qworkbench.core.csv_files import write_csv
from qworkbench.core.errors import SettingError
from qworkbench.core.progress import OnProgress
from qworkbench.measures.common.measure import MEASURES
from qworkbench.study import Study
from qworkbench.widgets import markup
from qworkbench.widgets.controls import field, offer, row, show, styled
from qworkbench.widgets.download import Download
from qworkbench.widgets.panel import InnerPanel, call
from qworkbench.widgets.worker import Task

Write = Callable[[Path, bool, OnProgress], Path]


class Keep(InnerPanel):
    _follows_views = True
    _title = "The whole study"
    _lead = "To open it again, unzip it and give its folder in the Model step."

    def __init__(self, study: Study, show_python: Callable[[str], None]) -> None:
        super().__init__(study, show_python)
        self._written: Path | None = None
        self._name = field(widgets.Text, "Study name", "Each kind of file adds its ending to this", value="my-study")
        self._where = field(
            widgets.Dropdown,
            "Send it to",
            "On the kernel's disk, the name may be a path",
            self._redraw,
            options=[("This browser", "browser"), ("The kernel's disk", "disk")],
        )
        self._overwrite = field(widgets.Checkbox, "Overwrite", "Replace the files of these names from an earlier save")
        self._table = field(widgets.Dropdown, "Table", "The latest result of this kind")
        self._download = Download("Download it again", "The file that was written last")
        self._buttons = [
            self._button("Save study", "Its variants, calibration, results and votes", self._save),
            self._button("Write report", "One HTML file that needs no network", self._report),
            self._button("Export votes", "As JSON Lines, in FastChat's form", self._export_votes),
            self._button("Export CSV", "All of this table's figures", self._export_table),
        ]
        self._lay_out(
            row(styled(self._name, "grow"), styled(self._where, "medium"), self._overwrite, self._download),
            row(*self._buttons[:3], styled(self._table, "medium", "right"), self._buttons[3]),
            self._status,
        )

    def _save(self) -> None:
        save = self._study.save
        self._write("study.save", "", lambda path, over, report: save(path, overwrite=over, progress=report))

    def _report(self) -> None:
        self._write("study.report", ".html", lambda path, over, _: self._study.report(path, overwrite=over))

    def _export_votes(self) -> None:
        export = self._study.arena.export
        self._write("study.arena.export", "-votes.jsonl", lambda path, over, _: export(path, overwrite=over))

    def _export_table(self) -> None:
        kind = self._table.value
        rows = self._study.results.latest(kind).records()
        as_python = f"study.results.latest({kind!r}).to_csv"
        self._write(as_python, f"-{kind}.csv", lambda path, over, _: write_csv(rows, path, over))

    def _write(self, as_python: str, ending: str, write: Write) -> None:
        if not (name := self._name.value.strip().rstrip("/")):
            raise SettingError("The study has no name.", "Type one, such as my-study.")
        name, to_browser = name + ending, self._where.value == "browser"
        overwrite = self._overwrite.value and not to_browser

        def work(progress: OnProgress) -> None:
            self._download.offer(None)
            self._written = write(self._download.place(name) if to_browser else Path(name), overwrite, progress)
            self._download.offer(self._written, start=to_browser)

        self._show_python(call(as_python, name, overwrite=overwrite or None))
        self._run(f"Writing {name}", work)

    def _on_end(self, task: Task) -> None:
        if task.error is None and self._written:
            sent = self._where.value == "browser"
            name, path = self._download.file_name, self._written.resolve()
            words = f"Sent to this browser: {name}" if sent else f"Written: {path}"
            self._download.description = "Download it again" if sent else "Download it"
            self._status.say(markup.notices([words], "good"))

    def _hear(self, change: str) -> None:
        if change != "selection" and not self._busy:  # the file is of the study as it was
            self._download.clear()

    def _refresh(self) -> None:
        votes = self._study.arena.votes
        kinds = self._study.results.overview()
        offer(self._table, [(MEASURES[kind].title, kind) for kind in kinds])
        show(self._overwrite, self._where.value == "disk")
        self._where.disabled = self._busy
        for each, possible in zip(self._buttons, (True, True, votes, kinds), strict=True):
            each.disabled = self._busy or not possible
