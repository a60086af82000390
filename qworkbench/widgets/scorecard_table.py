"""The verdicts and the figures of a scorecard. Each figure is a button."""

from collections.abc import Callable
from importlib.resources import files
from typing import Any

import anywidget
import traitlets

from qworkbench.measures.scorecard.page import tables_html, verdict_html
from qworkbench.measures.scorecard.result import Scorecard
from qworkbench.widgets.controls import show


class ScorecardTable(anywidget.AnyWidget):
    """`on_click` gets the scorecard on show, a variant's name and the cell's key."""

    _esm = (files("qworkbench.widgets") / "scorecard_table.js").read_text(encoding="utf-8")
    html = traitlets.Unicode().tag(sync=True)
    selected = traitlets.Unicode().tag(sync=True)

    def __init__(self, on_click: Callable[[Scorecard, str, str], None]) -> None:
        super().__init__()
        self._on_click = on_click
        self._drawn: tuple[Scorecard | None, bool] = None, False
        self.on_msg(self._hear)
        self.add_class("qw-scorecard")

    def draw(self, card: Scorecard | None, *, running: bool) -> None:
        show(self, card)
        if card is self._drawn[0] and running == self._drawn[1]:
            return
        self._drawn = card, running
        shown = [name for name in card or () if card and (card[name].finished or not running)]
        self.html = (
            "".join(verdict_html(name, card.verdicts[name]) for name in shown) + tables_html(card) if card else ""
        )

    def _hear(self, _: object, content: dict[str, Any], buffers: object) -> None:
        card, (place, _, key) = self._drawn[0], str(content.get("clicked", "")).partition(" ")
        if card and key and int(place) < len(card):
            self.selected = content["clicked"]
            self._on_click(card, [*card][int(place)], key)
