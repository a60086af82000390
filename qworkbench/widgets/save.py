"""Write a variant to a folder or download it, and see how to load it elsewhere."""

import re
from collections.abc import Mapping
from pathlib import Path

import ipywidgets as widgets

from qworkbench.core.display import Table, size
from qworkbench.core.progress import OnProgress
from qworkbench.formats.common.format import FORMATS, Format, default_format
from qworkbench.formats.common.runtimes import RUNTIMES, Runtime, not_checked
from qworkbench.formats.common.save import format_notices, saved_kind
from qworkbench.formats.common.saved import Saved
from qworkbench.formats.common.spec import CheckpointSpec, spec_of
from qworkbench.formats.common.usage import usage
from qworkbench.study import Study
from qworkbench.study.variant import Variant
from qworkbench.widgets import markup
from qworkbench.widgets.code_box import CodeBox
from qworkbench.widgets.controls import column, field, fold, inputs, offer, row, show, styled
from qworkbench.widgets.download import Download
from qworkbench.widgets.keep import Keep
from qworkbench.widgets.notebook import write_notebook
from qworkbench.widgets.panel import StudyPanel, call
from qworkbench.widgets.verdicts import band_on, verdict_on
from qworkbench.widgets.worker import Task

_UNROUNDED = {
    "transformed": "Transformed only: scaled or rotated floats, with nothing rounded",
    "float": "The model as it was loaded, with nothing rounded",
}


class SavePanel(StudyPanel):
    """Saves one of the study's variants as a checkpoint."""

    _step = "Save"
    _title = "Take it with you"
    _lead = "The checkpoint stands alone, with its tokenizer, recipe and model card. It is reloaded and checked."

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self._saved: Saved | None = None
        self._saved_as: tuple[str, str] | None = None  # the id of its variant, and its format
        self._kept = ""  # the Python of the last thing done to the whole study
        self._offered_for: str | None = None  # the id of the variant whose format was suggested
        self._variant = field(widgets.Dropdown, "Variant", "Which one to save", self._redraw)
        self._format = field(widgets.Dropdown, "Format", "How to lay it out on disk", self._redraw, options=[*FORMATS])
        self._folder = field(widgets.Text, "Folder", "Where the kernel runs; relative to the notebook", self._redraw)
        self._overwrite = field(widgets.Checkbox, "Overwrite", "Replace a checkpoint that is there", self._redraw)
        self._go = self._button("Save checkpoint", "Write it, reload it and check it", self._save, "primary", "main")
        self._download = Download("Download", "The checkpoint that was just saved, to this computer", "primary")
        self._answer, self._about, self._verdicts, self._overview = (widgets.HTML() for _ in range(4))
        self._usage = CodeBox("To load it elsewhere")
        self._export = self._button("Export notebook", "The Python that makes this study again", self._write_notebook)
        self._notebook = Download("Download the notebook", "To this computer")
        menus = [styled(menu, "medium") for menu in (self._variant, self._format)]
        self._form = row(*menus, styled(self._folder, "grow"), self._overwrite, self._go)
        self._facts = column(self._answer, self._verdicts, self._about)
        self._more = fold("How to load it, and where each variant runs", self._usage, self._overview)
        self._more.observe(lambda _: self._redraw(), "selected_index")
        self._none = widgets.HTML(markup.empty("There is no variant yet. Make one in the Goal or the Quantize step."))
        self._lay_out(
            self._form,
            styled(row(styled(self._status, "grow"), self._download), "tight"),
            styled(self._facts, "tight"),
            self._more,
            self._none,
            Keep(study, self._show_kept),
            row(self._export, self._notebook),
        )

    @property
    def _destination(self) -> str:
        return self._folder.value.strip() or self._folder.placeholder

    def _show_kept(self, python: str) -> None:
        self._kept = python
        self._redraw()

    def _save(self) -> None:
        variant, format = self._study.variants[self._variant.value], self._format.value
        folder, overwrite = Path(self._destination), self._overwrite.value

        def work(progress: OnProgress) -> None:
            self._saved_as = None
            with self._study.original_on_disk():
                self._saved = variant.save(folder, format=format, overwrite=overwrite, progress=progress)
            self._saved_as = variant.id, format

        self._run(f"Writing and checking {folder}", work)

    def _write_notebook(self) -> None:
        self._notebook.offer(write_notebook(self._study, self._notebook.place("study.ipynb")), start=True)

    def _hear(self, change: str) -> None:
        self._notebook.offer(None)  # it is of the study as that was

    def _on_end(self, task: Task) -> None:
        if task.error is None and self._saved is not None:
            saved = self._saved
            done = f"Saved and checked: {saved.path}, as {saved.format} ({saved.kind})."
            done += f" With all its files, the folder has {size(saved.bytes)}."
            self._status.say(markup.notices([done], "good") + markup.notices(saved.notices))

    def _is_done(self) -> bool:
        return self._saved is not None

    def _refresh(self) -> None:
        variants = self._study.variants
        has_choice, names = self._variant.value in variants, {each.id: name for name, each in variants.items()}
        offer(self._variant, [(name, name) for name in variants])
        if variants and not has_choice:  # the last one, if it was only renamed, or else the newest
            self._variant.value = names.get(self._offered_for or "", [*variants][-1])
        variant = variants.get(self._variant.value)
        for part in (self._form, self._facts, self._more):
            show(part, variant)
        show(self._none, variant is None)
        if variant is None:
            self._download.offer(None)
            self._show_python(self._kept or "# Make a variant first.")
            return
        spec = spec_of(variant.loaded)
        if variant.id != self._offered_for:  # start from the format that it gets by default
            self._offered_for, fitted = variant.id, (variant.provenance.fitted or {}).get("format")
            self._format.value = fitted if fitted in FORMATS else default_format(spec).name

        name = self._format.value
        model = Path(self._study.summary.name).name
        self._folder.placeholder = re.sub(r"[^\w.-]+", "-", f"{model}-{variant.name}-{name}").strip("-.")
        format = FORMATS[name]
        conflicts, kind = format.conflicts(spec), saved_kind(variant.provenance, format, spec)
        self._go.disabled = self._busy or bool(conflicts)
        for control in inputs(self._form):
            control.disabled = self._busy
        self._download.offer(self._saved.path if self._saved and self._saved_as == (variant.id, name) else None)
        self._answer.value = self._judge(variant, format)
        self._about.value = markup.badge(kind) + markup.hint(_UNROUNDED.get(kind, format.summary))
        if conflicts:
            self._verdicts.value = markup.notices(conflicts, "error")
        else:
            # The badge has said what kind it is, and the tiles say what keeps a runtime from reading it.
            notices = [] if kind in _UNROUNDED else format_notices(variant.loaded, variant.provenance, format, spec)
            self._verdicts.value = _verdicts(format, spec) + markup.notices(notices)
            self._usage.lines = usage(self._destination, format, spec)
        show(self._usage, not conflicts)
        is_open = self._more.selected_index is not None  # it takes a trial for each variant and format
        self._overview.value = _overview(variants, self._study.colours) if is_open else ""
        save = call("save", self._destination, format=name, overwrite=self._overwrite.value or None)
        line = f"# {name} cannot hold this variant." if conflicts else f"study.variants[{variant.name!r}].{save}"
        self._show_python(line, *filter(None, [self._kept]))

    def _judge(self, variant: Variant, format: Format) -> str:
        """That it loads says nothing of how good it is, so its size and its verdict come first."""
        verdict = verdict_on(self._study, variant.name)
        packed = "" if format.kind == "packed" or variant.kind != "packed" else " packed, and this format unpacks it"
        said = " ".join(verdict.reasons) if verdict else "The Scorecard step says how good it is."
        words = f"{variant.name} takes {size(variant.file_bytes)}{packed}."
        return markup.answer(words, said, badge=band_on(self._study, variant.name))


def _verdicts(format: Format, spec: CheckpointSpec) -> str:
    """For each runtime, whether it runs this checkpoint, and if not, why."""
    tiles = []
    for runtime in RUNTIMES.values():
        if format in runtime.formats:
            tiles.append((runtime.title, *_verdict(runtime, format, spec)))
        else:
            tiles.append((runtime.title, "No", f"It does not read {format.name}."))
    return markup.tiles(*tiles, ("qworkbench", "Loads it", "With qw.load, and on the command line."))


def _verdict(runtime: Runtime, format: Format, spec: CheckpointSpec) -> tuple[str, str]:
    if reasons := runtime.conflicts(format, spec):
        return "No", " ".join(reasons)
    return ("Not checked", why) if (why := not_checked(runtime, format, spec)) else ("Loads it", runtime.how)


def _overview(variants: Mapping[str, Variant], colours: Mapping[str, int]) -> str:
    """For each variant, the formats in which each runtime runs it."""
    rows = []
    for name, variant in variants.items():
        spec = spec_of(variant.loaded)
        held = [format for format in FORMATS.values() if not format.conflicts(spec)]
        cells = []
        for runtime in RUNTIMES.values():
            read = [format for format in held if not runtime.conflicts(format, spec)]
            packed = [format for format in read if format.kind == "packed" and spec.layers]
            names = ", ".join(f.name + " (not checked)" * bool(not_checked(runtime, f, spec)) for f in packed or read)
            cells.append(f"only as {names}" if names and spec.layers and not packed else names or "–")
        rows.append((name, *cells))
    header = ("variant", *(f"In {runtime.title}" for runtime in RUNTIMES.values()))
    return markup.text("Where each variant will run, and in which formats", "label") + markup.table(
        Table(header, rows), colours
    )
