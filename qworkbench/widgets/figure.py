"""A widget that draws a plotly figure.

plotly's own FigureWidget sends 5 MB of JavaScript with every figure. Here each kernel sends plotly.js once,
from the installed package, and a figure is only its JSON.
"""

import gzip
from base64 import b64encode
from collections.abc import Callable
from importlib.resources import files
from typing import Any, ClassVar

import anywidget
import ipywidgets as widgets
import plotly
import plotly.graph_objects as go
import traitlets

from qworkbench.widgets.controls import show


class _Library(anywidget.AnyWidget):
    _esm = "export default {};"
    gzipped = traitlets.Unicode().tag(sync=True)  # in base64, since Colab loses binary buffers

    _shared: ClassVar["_Library | None"] = None

    @classmethod
    def shared(cls) -> "_Library":
        if cls._shared is None or cls._shared.comm is None:
            source = (files("plotly") / "package_data" / "plotly.min.js").read_bytes()
            cls._shared = cls(gzipped=b64encode(gzip.compress(source, compresslevel=5)).decode())
        return cls._shared


class FigureView(anywidget.AnyWidget):
    """`on_click` gets the items of the `customdata` of the point that was clicked."""

    # A string, since anywidget never lets go of a widget whose source is a path.
    _esm = (files("qworkbench.widgets") / "figure.js").read_text(encoding="utf-8")
    library = traitlets.Instance(_Library).tag(sync=True, **widgets.widget_serialization)
    version = traitlets.Unicode(plotly.__version__).tag(sync=True)
    spec = traitlets.Unicode().tag(sync=True)

    def __init__(self, on_click: Callable[..., None] | None = None) -> None:
        super().__init__(library=_Library.shared())
        self._on_click = on_click
        self.on_msg(self._hear)
        self.add_class("qw-figure")
        self.draw(None)

    def draw(self, figure: go.Figure | None, subject: str = "") -> None:
        """The user's zoom lasts for as long as `subject` stays the same."""
        show(self, figure is not None)
        self.spec = "" if figure is None else figure.update_layout(uirevision=f"of {subject}").to_json()

    def _hear(self, _: widgets.Widget, content: dict[str, Any], buffers: object) -> None:
        if self._on_click is not None and "clicked" in content:
            self._on_click(*content["clicked"])
