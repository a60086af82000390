"""Step 9: write a variant to a folder, and see how to load it elsewhere."""

import re
from pathlib import Path

import ipywidgets as widgets

from qworkbench.errors import SettingError
from qworkbench.formats import FORMATS
from qworkbench.formats.cargo import cargo_of
from qworkbench.progress import OnProgress
from qworkbench.results.base import size
from qworkbench.results.plan import Saved
from qworkbench.study import Study
from qworkbench.variant import Variant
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
    _lead = "The checkpoint stands alone, with its tokenizer and recipe. It is reloaded and checked."

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self._saved: Saved | None = None
        self._kept = ""  # the Python of the last thing done to the whole study
        self._offered_for: Variant | None = None
        self._conflicts: dict[str, list[str]] = {}
        self._variant = field(widgets.Dropdown, "Variant", "Which one to save", self._redraw)
        self._format = field(widgets.Dropdown, "Format", "How to lay it out on disk", self._redraw, options=[*FORMATS])
        self._folder = field(widgets.Text, "Folder", "Where the kernel runs; relative to the notebook", self._redraw)
        self._overwrite = field(widgets.Checkbox, "Overwrite", "Replace a checkpoint that is there", self._redraw)
        self._go = button("Save checkpoint", "Write it, reload it and check it", self._guarded(self._save), "primary")
        self._about = widgets.HTML()
        self._usage = widgets.HTML()
        menus = [styled(menu, "medium") for menu in (self._variant, self._format)]
        self._form = column(
            row(*menus, styled(self._folder, "grow"), self._overwrite, self._go),
            self._about,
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
        chosen = self._offered_for if self._variant.value not in variants else None
        offer(self._variant, [(name, name) for name in variants])
        if chosen is not None and chosen in variants.values():  # it was renamed, and is still the one to save
            self._variant.value = chosen.name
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
        self._go.disabled = self._busy or bool(self._conflicts[name])
        kind = variant._provenance.kind(packed=FORMATS[name].kind == "packed")
        about = markup.badge(kind) + markup.hint(_UNROUNDED.get(kind, FORMATS[name].summary))
        self._about.value = about + markup.notices(self._conflicts[name], "error")
        self._about.value += markup.notices(FORMATS[name].cautions(cargo_of(variant._loaded)))
        self._usage.value = markup.code(
            FORMATS[name].usage(self._destination, cargo_of(variant._loaded)), "To load it elsewhere"
        )
        show(self._usage, not self._conflicts[name])
        save = call("save", self._destination, format=name, overwrite=self._overwrite.value or None)
        self._show_python(f"study.variants[{variant.name!r}].{save}")

    def _offer_formats(self, variant: Variant | None) -> None:
        """Start from the first format that can hold this variant."""
        self._offered_for = variant
        if variant is not None:
            self._conflicts = {name: FORMATS[name].conflicts(cargo_of(variant._loaded)) for name in FORMATS}
            self._format.value = min(FORMATS, key=lambda name: bool(self._conflicts[name]))
