"""The list of a study's variants, under the quantize step: rename, remove, or add a saved one."""

from collections.abc import Callable

import ipywidgets as widgets

from qworkbench.core.display import size
from qworkbench.core.errors import SettingError
from qworkbench.core.progress import OnProgress
from qworkbench.core.watching import watching
from qworkbench.study import Study
from qworkbench.study.variant import Variant, load
from qworkbench.widgets import markup
from qworkbench.widgets.controls import button, column, field, fold, replace_children, row, show, styled
from qworkbench.widgets.panel import InnerPanel
from qworkbench.widgets.picker import members
from qworkbench.widgets.verdicts import band_on


class Shelf(InnerPanel):
    _title = "Variants"
    _lead = "Click a name to change it."

    def __init__(self, study: Study) -> None:
        super().__init__(study, lambda lines: None)  # a script makes the variants as they now are
        self._rows: dict[Variant, _Row] = {}
        self._list = styled(column(), "list")
        self._none = widgets.HTML(markup.empty("No variants yet. Press Run to make the first."))
        self._folder = field(widgets.Text, "Checkpoint", "A folder, file or hub id of this model", self._redraw)
        self._go = self._button("Add", "Load it as a variant", self._add)
        saved = fold("Add a saved checkpoint or a GGUF file", row(styled(self._folder, "grow"), self._go))
        self._lay_out(self._status, self._list, self._none, saved)

    def _rename(self, variant: Variant, name: str) -> None:
        self._run("Renaming", lambda _: self._study.rename(variant, name))

    def _ask_to_remove(self, variant: Variant) -> None:
        """A variant can be hours of work."""
        self._confirm(f"{variant.name} is lost unless it was saved.", "Yes, remove", lambda: self._remove(variant))

    def _remove(self, variant: Variant) -> None:
        self._run("Removing", lambda _: self._study.remove(variant))

    def _add(self) -> None:
        folder = self._folder.value.strip()
        if not folder:
            raise SettingError("No checkpoint is named.", "Type the folder that a variant was saved to.")

        def work(progress: OnProgress) -> None:
            with watching(progress):
                loaded = load(folder, device=self._study.summary.device)
            self._study.add(loaded)

        self._run(f"Loading {folder}", work)

    def _refresh(self) -> None:
        rename, remove = self._guarded(self._rename), self._guarded(self._ask_to_remove)
        self._rows = {
            variant: self._rows.get(variant) or _Row(variant, colour, rename, remove)
            for _, variant, colour in members(self._study)
        }
        replace_children(self._list, list(self._rows.values()))
        show(self._list, self._rows)
        show(self._none, not self._rows)
        self._go.disabled = self._busy
        for variant, line in self._rows.items():
            line.band.value, line.remove.disabled = band_on(self._study, variant.name), self._busy
            if not self._busy:  # else a rename may be waiting, and what was typed should stay
                line.name.value = variant.name


class _Row(widgets.Box):
    def __init__(
        self,
        variant: Variant,
        colour: int,
        on_rename: Callable[[Variant, str], None],
        on_remove: Callable[[Variant], None],
    ) -> None:
        def rename() -> None:
            if self.name.value != variant.name:
                on_rename(variant, self.name.value.strip())

        self.name = field(
            widgets.Text, "Rename", "Type a new name", rename, value=variant.name, continuous_update=False
        )
        made = variant.provenance
        facts = f"{size(variant.file_bytes)} · {variant.kind}"
        origin = [recipe.brief()] if (recipe := made.asked or made.recipe) else []
        origin += (
            [f"from {made.calibration['tokens']:,} tokens of {made.calibration['text']}"] if made.calibration else []
        )
        about = widgets.HTML(
            markup.prose(facts, "facts") + markup.hint(", ".join(origin)) + markup.notices(variant.notices)
        )
        self.band = widgets.HTML()
        self.remove = button("Remove", "Take this variant out of the study", lambda: on_remove(variant), "chip")
        super().__init__([styled(self.name, "unlabelled"), styled(about, "grow"), self.band, self.remove])
        styled(self, "row", "variant").add_class(markup.colour_class(colour))
