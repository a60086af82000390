"""Tick boxes that choose among a study's variants. They follow the variant, so a rename loses nothing."""

import ipywidgets as widgets

from qworkbench.core.display import ORIGINAL
from qworkbench.study import Study
from qworkbench.study.variant import Variant
from qworkbench.widgets import markup
from qworkbench.widgets.controls import Action, field, replace_children, show, styled


def members(study: Study) -> list[tuple[str, Variant, int]]:
    """Each variant's name, itself and its colour. One that is being renamed just now is left out."""
    variants, colours = study.variants, study.colours
    return [(name, variant, colours[name]) for name, variant in variants.items() if name in colours]


class VariantPicker(widgets.Box):
    """New variants start out ticked."""

    def __init__(self, tooltip: str, on_change: Action) -> None:
        super().__init__()
        styled(self, "row", "tight")
        self._tip, self.on_change = tooltip, on_change
        self._boxes: dict[Variant, widgets.Checkbox] = {}

    @property
    def chosen(self) -> list[str]:
        return [variant.name for variant, box in self._boxes.items() if box.value]

    @property
    def or_original(self) -> list[str]:
        """The names to give a measure, where naming none would mean all of them."""
        return self.chosen or [ORIGINAL]

    def to_write(self, study: Study) -> list[str]:
        """The same for the Python on show, which names none if all are ticked."""
        return [] if self.chosen == list(study.variants) else self.or_original

    def refresh(self, study: Study) -> None:
        boxes = {}
        for name, variant, colour in members(study):
            box = self._boxes.get(variant)
            if box is None:
                box = field(widgets.Checkbox, name, self._tip, self.on_change, value=True)
                styled(box, "pick").add_class(markup.colour_class(colour))
            box.description = name
            boxes[variant] = box
        self._boxes = boxes
        replace_children(self, list(boxes.values()))
        show(self, boxes)
