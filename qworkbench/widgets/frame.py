"""What the workbench and a lone panel both need: the style sheet, and a face for pages without a kernel."""

import threading
from importlib.resources import files
from typing import Any

import ipywidgets as widgets

from qworkbench.measures.plots.theme import PALETTE
from qworkbench.study import Study
from qworkbench.widgets import markup
from qworkbench.widgets.access import Access
from qworkbench.widgets.controls import discard, show, styled
from qworkbench.widgets.small_machines import fit_threads
from qworkbench.widgets.worker import WORKER, is_blocking


class _Drawing:
    """A re-entrant lock. In the blocking mode, work that was queued under it is done once it is let go."""

    def __init__(self) -> None:
        self._lock, self._depth = threading.RLock(), 0

    def __enter__(self) -> None:
        self._lock.acquire()
        self._depth += 1

    def __exit__(self, *error: object) -> None:
        self._depth -= 1
        outermost = not self._depth
        self._lock.release()
        if outermost:
            WORKER.catch_up()


# Clicks, cells and the worker all redraw, each on its own thread. Whoever holds this lock must never
# wait for a study's lock, because a study announces changes while it holds that.
DRAWING = _Drawing()

_STYLE = (files("qworkbench.widgets") / "style.css").read_text(encoding="utf-8") + "".join(
    f".qw .qw-colour-{slot} {{ --qw-model: {colour}; }}" for slot, colour in enumerate(PALETTE)
)


class Frame(widgets.Box):
    def __init__(self, study: Study | None) -> None:
        is_blocking()  # a wrong setting is named now, and not at the first click
        fit_threads()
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
        self.children = [style, Access(), *children]

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: run this cell in Jupyter to use it>"

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        """A saved notebook keeps no live widget, so it gets the study's table instead."""
        words = f"qworkbench's {type(self).__name__} is interactive. Run this cell in Jupyter to use it."
        html, text = markup.hint(words), words
        if self.study is not None:
            html, text = html + self.study.table().html(), f"{text}\n{self.study.table().text()}"
        return {**super()._repr_mimebundle_(**options), "text/plain": text, "text/html": html}
