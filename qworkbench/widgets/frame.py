"""What the workbench and a lone panel both need: the style sheet, and a face for pages without a kernel."""

import threading
from importlib.resources import files
from typing import Any

import ipywidgets as widgets

from qworkbench.plots.theme import PALETTE
from qworkbench.study import Study
from qworkbench.widgets import markup
from qworkbench.widgets.controls import discard, show, styled

# Clicks, cells and the worker all redraw, each on its own thread. Whoever holds this lock must never
# wait for a study's lock, because a study announces changes while it holds that.
DRAWING = threading.RLock()

_STYLE = (files("qworkbench.widgets") / "style.css").read_text(encoding="utf-8") + "".join(
    f".qw .qw-colour-{slot} {{ --qw-model: {colour}; }}" for slot, colour in enumerate(PALETTE)
)


class Frame(widgets.Box):
    def __init__(self, study: Study | None) -> None:
        super().__init__()
        self._study = study
        self._closed = False
        styled(self, "column").add_class("qw")

    @property
    def study(self) -> Study | None:
        """The study that this widget shows. None until a model has been loaded."""
        return self._study

    def close(self) -> None:
        """Stop this widget's work and let go of the study, which itself is left as it is."""
        if getattr(self, "_closed", True):
            return
        self._closed = True
        self._release()
        parts = [*self.children, self.layout]
        super().close()
        discard(*parts)

    def _release(self) -> None:
        """Undo whatever would outlive the widget."""

    def _fill(self, *children: widgets.Widget) -> None:
        style = widgets.HTML(f"<style>{_STYLE}</style>")
        show(style, False)
        self.children = [style, *children]

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: run this cell in Jupyter to use it>"

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        """A saved notebook keeps no live widget, so it gets the study's table instead."""
        words = f"qworkbench's {type(self).__name__} is interactive. Run this cell in Jupyter to use it."
        html, text = markup.hint(words), words
        if self.study is not None:
            html, text = html + self.study.table().html(), f"{text}\n{self.study.table().text()}"
        return {**super()._repr_mimebundle_(**options), "text/plain": text, "text/html": html}
