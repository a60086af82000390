"""A button that uploads a file in pieces. ipywidgets' own sends one message, which Jupyter drops beyond 10 MB."""

from base64 import b64decode
from importlib.resources import files
from typing import Any

import anywidget
import traitlets

from qworkbench.core.display import size
from qworkbench.core.files import MEGABYTE
from qworkbench.data.sources import UPLOAD_BYTES


class Upload(anywidget.AnyWidget):
    """`value` holds one file at most, as its "name" and "content". While that is empty, `status` may say why."""

    _esm = (files("qworkbench.widgets") / "upload.js").read_text(encoding="utf-8")
    description = traitlets.Unicode().tag(sync=True)
    tooltip = traitlets.Unicode(None, allow_none=True).tag(sync=True)  # ipywidgets 7 has none
    accept = traitlets.Unicode().tag(sync=True)
    limit = traitlets.Int(UPLOAD_BYTES).tag(sync=True)
    value: Any = traitlets.Any(())
    status = traitlets.Unicode()

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._name, self._size, self._received = "", 0, bytearray()
        self.on_msg(self._hear)

    def _hear(self, _: object, content: dict[str, Any], buffers: object) -> None:
        if "name" in content:
            self._name, self._size, self._received = content["name"], content["size"], bytearray()
            self.value = ()
        elif content.get("start") == len(self._received):
            self._received += b64decode(content["piece"])
        else:
            self.status = f"{self._name} did not arrive whole. Choose it again."
            return
        if self._size > self.limit:
            over = f"{self._name} has {size(self._size)}, and the limit is {self.limit // MEGABYTE} MB."
            self.status = f"{over} Give it by its path."
        elif len(self._received) < self._size:
            self.status = f"{self._name} is on its way: {len(self._received) / self._size:.0%}."
        else:
            self.status = ""
            self.value, self._received = ({"name": self._name, "content": bytes(self._received)},), bytearray()
