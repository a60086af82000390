"""A button that hands a file or a folder on the kernel's disk to the browser.

The server streams it (`qworkbench/downloads.py`). Where the server is not ours, as in Colab, or on another machine
than the kernel, the page asks the kernel for it instead, a piece at a time.
"""

import shutil
import tempfile
import weakref
from base64 import b64encode
from collections.abc import Iterator
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

import anywidget
import traitlets
from filelock import BaseFileLock, FileLock, Timeout

from qworkbench import downloads
from qworkbench.core.errors import SettingError
from qworkbench.core.files import is_bare_name
from qworkbench.hardware.memory_maps import explaining_scratch, scratch_folder
from qworkbench.widgets.controls import show, styled


class Download(anywidget.AnyWidget):
    """It is hidden until something is on offer. `path` is what that is."""

    _esm = (files("qworkbench.widgets") / "download.js").read_text(encoding="utf-8")
    description = traitlets.Unicode().tag(sync=True)
    tip = traitlets.Unicode().tag(sync=True)
    styles = traitlets.Unicode().tag(sync=True)
    disabled = traitlets.Bool(False).tag(sync=True)
    route = traitlets.Unicode().tag(sync=True)
    file_name = traitlets.Unicode().tag(sync=True)

    def __init__(self, label: str, tooltip: str, *styles: str) -> None:
        super().__init__(description=label, tip=tooltip, styles=" ".join(f"qw-{style}" for style in styles))
        self.path: Path | None = None
        self._withdraw: Any = None
        self._delete: Any = None
        self._stream: Iterator[bytes] = iter(())
        self.on_msg(self._hear)
        show(styled(self, "download"), False)

    def place(self, name: str) -> Path:
        """A path at which to write something to offer. It lasts until the next call, or until this widget is closed."""
        if not is_bare_name(name):
            raise SettingError(f"{name!r} cannot name a file.", "Leave out slashes and colons.")
        self.clear()
        with explaining_scratch():
            folder, lock = _temporary_folder()
        self._delete = weakref.finalize(self, _delete, folder, lock)
        (folder / "files").mkdir()
        return folder / "files" / name

    def offer(self, path: Path | None, *, start: bool = False) -> None:
        """With `start`, the download begins now. Without, it waits for a click."""
        if path != self.path:
            if self._withdraw:
                self._withdraw()
            ticket = downloads.offer(path) if path else ""
            self._withdraw = weakref.finalize(self, downloads.withdraw, ticket) if path else None
            with self.hold_sync():
                self.path, self.route = path, downloads.ROUTE + ticket
                self.file_name = downloads.download_name(path) if path else ""
            show(self, path)
        if path and start:
            self.send({"start": self.route, "name": self.file_name})

    def close(self) -> None:
        for finalizer in (getattr(self, "_withdraw", None), getattr(self, "_delete", None)):
            if finalizer:
                finalizer()
        super().close()

    def clear(self) -> None:
        """Offer nothing, and delete what was written at `place`."""
        self.offer(None)
        if self._delete:
            self._delete()

    def _hear(self, _: object, content: dict[str, Any], buffers: object) -> None:
        """Pieces go as text, since Colab loses binary buffers."""
        try:
            if self.path is None or content.get("route") != self.route:
                raise FileNotFoundError(0, "it is no longer on offer")
            if content.get("first"):
                self._stream = downloads.pieces(self.path)
            piece = next(self._stream, None)
            self.send({"piece": None if piece is None else b64encode(piece).decode()})
        except OSError as error:
            self.send({"failed": error.strerror})


def _temporary_folder() -> tuple[Path, BaseFileLock]:
    """A private folder. Each is locked by its kernel, so one that is not was left by a kernel that died."""
    scratch_folder().mkdir(parents=True, exist_ok=True)
    for old in scratch_folder().glob("download-*/files"):
        with suppress(Timeout, OSError):
            (lock := FileLock(old.with_name("lock"))).acquire(timeout=0)
            _delete(old.parent, lock)
    folder = Path(tempfile.mkdtemp(prefix="download-", dir=scratch_folder()))
    (lock := FileLock(folder / "lock", thread_local=False)).acquire()
    return folder, lock


def _delete(folder: Path, lock: BaseFileLock) -> None:
    lock.release()
    shutil.rmtree(folder, ignore_errors=True)
