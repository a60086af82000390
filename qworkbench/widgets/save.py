"""Step 10: write a variant to a folder, and see how to load it elsewhere."""

import re
from collections.abc import Mapping
from pathlib import Path

import ipywidgets as widgets

from qworkbench.core.display import Table, size
from qworkbench.core.errors import SettingError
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
from qworkbench.widgets.controls import button, column, field, offer, row, show, styled
from qworkbench.widgets.keep import Keep
from qworkbench.widgets.panel import StudyPanel, call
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
        self._kept = ""  # the Python of the last thing done to the whole study
        self._offered_for: Variant | None = None
        self._variant = field(widgets.Dropdown, "Variant", "Which one to save", self._redraw)
        self._format = field(widgets.Dropdown, "Format", "How to lay it out on disk", self._redraw, options=[*FORMATS])
        self._folder = field(widgets.Text, "Folder", "Where the kernel runs; relative to the notebook", self._redraw)
        self._overwrite = field(widgets.Checkbox, "Overwrite", "Replace a checkpoint that is there", self._redraw)
        self._go = button("Save checkpoint", "Write it, reload it and check it", self._guarded(self._save), "primary")
        self._about = widgets.HTML()
        self._verdicts = widgets.HTML()
        self._usage = widgets.HTML()
        self._overview = widgets.HTML()
        menus = [styled(menu, "medium") for menu in (self._variant, self._format)]
        self._form = column(
            self._overview,
            row(*menus, styled(self._folder, "grow"), self._overwrite, self._go),
            self._about,
            self._verdicts,
            self._status,
            self._usage,
        )
        self._none = widgets.HTML(markup.empty("There is no variant yet. Quantize the model first."))
        self._lay_out(self._form, self._none, Keep(study, self._show_kept))

    @property
    def _destination(self) -> str:
        return self._folder.value.strip() or self._folder.placeholder

    def _show_kept(self, python: str) -> None:
        self._kept = python
        self._show_python(python)
        show(self._python, True)

    def _save(self) -> None:
        variant = self._study.variants.get(self._variant.value)
        if variant is None:
            raise SettingError("There is no variant to save.", "Quantize the model first.")
        folder, format, overwrite = (
            Path(self._destination),
            self._format.value,
            self._overwrite.value,
        )

        def work(progress: OnProgress) -> None:
            self._saved = variant.save(folder, format=format, overwrite=overwrite)

        self._run(f"Writing and checking {folder}", work, stoppable=False)

    def _on_end(self, task: Task) -> None:
        if task.error is None and self._saved is not None:
            saved = self._saved
            done = f"Saved and checked: {saved.path}, {size(saved.bytes)} as {saved.format} ({saved.kind})."
            self._status.say(markup.notices([done], "good") + markup.notices(saved.notices))

    def _is_done(self) -> bool:
        return self._saved is not None

    def _refresh(self) -> None:
        variants = self._study.variants
        has_choice, last = self._variant.value in variants, self._offered_for
        offer(self._variant, [(name, name) for name in variants])
        if variants and not has_choice:  # the last one, if it was only renamed, or else the newest
            self._variant.value = last.name if last is not None and last in variants.values() else [*variants][-1]
        variant = variants.get(self._variant.value)
        show(self._form, variant)
        show(self._python, variant or self._kept)
        show(self._none, variant is None)
        if variant is not self._offered_for:
            self._offer_formats(variant)
        if variant is None:
            return

        name = self._format.value
        model = Path(self._study.summary.name).name
        self._folder.placeholder = re.sub(r"[^\w.-]+", "-", f"{model}-{variant.name}").strip("-.")
        format, spec = FORMATS[name], spec_of(variant.loaded)
        conflicts, kind = format.conflicts(spec), saved_kind(variant.provenance, format, spec)
        self._go.disabled = self._busy or bool(conflicts)
        self._about.value = markup.badge(kind) + markup.hint(_UNROUNDED.get(kind, format.summary))
        if conflicts:
            self._verdicts.value = markup.notices(conflicts, "error")
        else:
            # The badge has said what kind it is, and the tiles say what keeps a runtime from reading it.
            notices = [] if kind in _UNROUNDED else format_notices(variant.loaded, variant.provenance, format, spec)
            self._verdicts.value = _verdicts(format, spec) + markup.notices(notices)
            self._usage.value = markup.code(usage(self._destination, format, spec), "To load it elsewhere")
        show(self._usage, not conflicts)
        self._overview.value = _overview(variants, self._study.colours)
        save = call("save", self._destination, format=name, overwrite=self._overwrite.value or None)
        self._show_python(f"study.variants[{variant.name!r}].{save}")

    def _offer_formats(self, variant: Variant | None) -> None:
        """Start from the format that this variant gets by default."""
        self._offered_for = variant
        if variant is not None:
            self._format.value = default_format(spec_of(variant.loaded)).name


def _verdicts(format: Format, spec: CheckpointSpec) -> str:
    """For each runtime, whether it runs this checkpoint, and if not, why."""
    tiles = []
    for runtime in RUNTIMES.values():
        if format in runtime.formats:
            tiles.append((runtime.title, *_verdict(runtime, format, spec)))
        else:
            tiles.append((runtime.title, "✕ No", f"It does not read {format.name}."))
    return markup.tiles(*tiles, ("qworkbench", "✓ Runs", "With qw.load, and on the command line."))


def _verdict(runtime: Runtime, format: Format, spec: CheckpointSpec) -> tuple[str, str]:
    if reasons := runtime.conflicts(format, spec):
        return "✕ No", " ".join(reasons)
    return ("? Not checked", why) if (why := not_checked(runtime, format, spec)) else ("✓ Runs", runtime.how)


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
