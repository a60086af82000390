"""The list of a study's variants, under the quantize step: rename, remove, or add a saved one."""

from collections.abc import Callable

import ipywidgets as widgets

from qworkbench.core.display import size
from qworkbench.core.errors import SettingError
from qworkbench.core.progress import OnProgress
from qworkbench.study import Study
from qworkbench.study.variant import Variant, load
from qworkbench.widgets import markup
from qworkbench.widgets.controls import button, column, field, fold, replace_children, row, show, styled
from qworkbench.widgets.panel import InnerPanel, call
from qworkbench.widgets.picker import members


class Shelf(InnerPanel):
    _title = "Variants"
    _lead = "Click a name to change it."

    def __init__(self, study: Study, show_python: Callable[[str], None]) -> None:
        super().__init__(study, show_python)
        self._rows: dict[Variant, _Row] = {}
        self._list = styled(column(), "list")
        self._none = widgets.HTML(markup.empty("No variants yet. Press Run to make the first."))
        self._folder = field(widgets.Text, "Checkpoint", "The folder or hub id of a checkpoint of this model")
        add = self._button("Add", "Load it as a variant", self._add)
        saved = fold("Add a saved checkpoint", row(styled(self._folder, "grow"), add))
        self._lay_out(self._list, self._none, saved, self._status)

    def _rename(self, variant: Variant, name: str) -> None:
        self._show_python(call("study.rename", variant.name, name))
        self._run("Renaming", lambda _: self._study.rename(variant, name))

    def _remove(self, variant: Variant) -> None:
        self._show_python(call("study.remove", variant.name))
        self._run("Removing", lambda _: self._study.remove(variant))

    def _add(self) -> None:
        folder = self._folder.value.strip()
        if not folder:
            raise SettingError("No checkpoint is named.", "Type the folder that a variant was saved to.")

        def work(progress: OnProgress) -> None:
            self._study.add(load(folder, device=self._study.summary.device))

        self._show_python(f"study.add({call('qw.load', folder)})")
        self._run(f"Loading {folder}", work, stoppable=False)

    def _refresh(self) -> None:
        rename, remove = self._guarded(self._rename), self._guarded(self._remove)
        self._rows = {
            variant: self._rows.get(variant) or _Row(variant, colour, rename, remove)
            for _, variant, colour in members(self._study)
        }
        replace_children(self._list, list(self._rows.values()))
        show(self._list, self._rows)
        show(self._none, not self._rows)
        if not self._busy:  # else a rename may be waiting, and what was typed should stay
            for variant, line in self._rows.items():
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
        facts = f"{variant.bits_per_weight:.2f} bits per weight · {size(variant.bytes)} · {variant.kind}"
        recipe = markup.hint(variant.recipe.brief()) if variant.recipe else ""
        about = widgets.HTML(markup.text(facts, "facts") + recipe + markup.notices(variant.notices))
        self._remove = button("Remove", "Take this variant out of the study", lambda: self._ask(True))
        self._sure = button("Yes, remove", "It is lost unless it was saved", lambda: on_remove(variant), "danger")
        self._keep = button("Keep", "Leave it in the study", lambda: self._ask(False))
        super().__init__([styled(self.name, "unlabelled"), styled(about, "grow"), self._remove, self._sure, self._keep])
        styled(self, "row", "variant").add_class(markup.colour_class(colour))
        self._ask(False)

    def _ask(self, asking: bool) -> None:
        """A variant can be hours of work, so removing it takes a second click."""
        show(self._remove, not asking)
        show(self._sure, asking)
        show(self._keep, asking)
