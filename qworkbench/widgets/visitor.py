"""Tell the app's visitors apart. They share a token and an account, so each browser keeps a random secret."""

import re
from collections.abc import Callable
from importlib.resources import files
from typing import Any

import anywidget
import traitlets

from qworkbench.study.recent import serves_visitors, set_visitor


class Visitor(anywidget.AnyWidget):
    """It takes no room. In the app, `on_known` is called once the browser has given its secret."""

    _esm = (files("qworkbench.widgets") / "visitor.js").read_text(encoding="utf-8")
    wanted = traitlets.Bool().tag(sync=True)

    def __init__(self, on_known: Callable[[], None]) -> None:
        super().__init__(wanted=serves_visitors(), layout={"display": "none"})
        self._on_known = on_known
        self.on_msg(self._hear)

    def _hear(self, _: object, content: dict[str, Any], buffers: object) -> None:
        if re.fullmatch("[0-9a-f]{32}", secret := str(content.get("secret"))):
            set_visitor(secret)
            self._on_known()
