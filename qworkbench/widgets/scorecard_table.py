"""A table of a scorecard's figures. Each figure is a button."""

from collections.abc import Callable
from importlib.resources import files
from typing import Any

import anywidget
import traitlets

from qworkbench.measures.scorecard.result import Scorecard
from qworkbench.widgets.controls import show
from qworkbench.widgets.wording import explained


class ScorecardTable(anywidget.AnyWidget):
    """`part` writes the table. `on_click` gets the scorecard on show, a variant's name and the cell's key."""

    _esm = (files("qworkbench.widgets") / "scorecard_table.js").read_text(encoding="utf-8")
    html = traitlets.Unicode().tag(sync=True)
    selected = traitlets.Unicode().tag(sync=True)

    def __init__(
        self, part: Callable[[Scorecard, Callable[[str], str]], str], on_click: Callable[[Scorecard, str, str], None]
    ) -> None:
        super().__init__()
        self._part, self._on_click = part, on_click
        self.card: Scorecard | None = None
        self.on_msg(self._hear)
        self.add_class("qw-scorecard")

    def draw(self, card: Scorecard | None) -> None:
        if card is not self.card:
            self.card, self.html = card, self._part(card, explained) if card else ""
        show(self, self.html)

    def _hear(self, _: object, content: dict[str, Any], buffers: object) -> None:
        place, _, key = str(content.get("clicked", "")).partition(" ")
        if self.card and key and int(place) < len(self.card):
            self._on_click(self.card, [*self.card][int(place)], key)
