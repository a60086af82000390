"""Python on show, with a button that copies it."""

import re
from importlib.resources import files
from typing import Any

import anywidget
import traitlets

from qworkbench.widgets import markup

LONGEST_LINE = 400  # as it is shown. The whole of it is copied.


class CodeBox(anywidget.AnyWidget):
    """`lines` are a step's own, and `head` is what they need before them. `script` is both."""

    _esm = (files("qworkbench.widgets") / "code_box.js").read_text(encoding="utf-8")
    title = traitlets.Unicode().tag(sync=True)
    html = traitlets.Unicode().tag(sync=True)
    script = traitlets.Unicode().tag(sync=True)
    head = traitlets.Unicode()
    lines = traitlets.Unicode()

    def __init__(self, title: str) -> None:
        super().__init__(title=title)
        self.add_class("qw-code")

    @traitlets.observe("head", "lines")
    def _draw(self, change: Any) -> None:
        head = f'<span class="qw-before">{_shown(self.head)}</span>\n' if self.head else ""
        with self.hold_sync():
            self.script, self.html = f"{self.head}\n{self.lines}".strip() + "\n", head + _shown(self.lines)


def _shown(source: str) -> str:
    return markup.python(re.sub(rf"(?m)^(.{{{LONGEST_LINE}}}).+$", r"\1…", source))
