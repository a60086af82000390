"""What ipywidgets leaves out for those who use a keyboard or a screen reader."""

from importlib.resources import files

import anywidget


class Access(anywidget.AnyWidget):
    """Put it in a frame, where it takes no room. It then looks after everything in that frame."""

    _esm = (files("qworkbench.widgets") / "access.js").read_text(encoding="utf-8")

    def __init__(self) -> None:
        super().__init__(layout={"display": "none"})
