"""The controls that choose a text, for calibration and for scoring."""

from collections.abc import Hashable
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ipywidgets as widgets

from qworkbench.core.errors import TextError
from qworkbench.core.files import MEGABYTE
from qworkbench.data.readers import COMPRESSED, SUFFIXES
from qworkbench.data.sources import UPLOAD_BYTES, TextFile
from qworkbench.widgets import markup
from qworkbench.widgets.controls import Action, column, field, row, show, styled
from qworkbench.widgets.upload import Upload

_NAMED = {"WikiText-2": "wikitext2", "C4": "c4", "pileval": "pileval", "Built-in text": "builtin"}
_MIXTURE, _DEFAULT, _NONE = "Mixture", "Default text", "None"
_CORPORA = {_MIXTURE: "mixture", _DEFAULT: None, _NONE: None, **_NAMED}
# How the name of each starts in a result.
_IN_RESULTS = {
    "WikiText-2 t": "WikiText-2",
    "C4 ": "C4",
    "pileval (": "pileval",
    "the built-in text (": "Built-in text",
    "the built-in mixture": _MIXTURE,
}
_ABOUT_MIXTURE = "Model-written prose, mathematics, chats and 18 other languages, with code from installed packages."
_PATH, _UPLOAD, _PASTE = "A file, by path", "Upload a file", "Paste text"
_KINDS = "Text, JSON, JSON Lines, CSV, TSV or parquet, compressed or not"
_LENGTHS = (32, 64, 128, 256, 512, 1024, 2048, 4096)


class TextSource:
    """`menu` and `about` go in a row of settings, and `details`, which depends on the choice, under it."""

    def __init__(
        self, on_change: Action, *, for_calibration: bool, first: str | None = None, optional: bool = False
    ) -> None:
        usual = _MIXTURE if for_calibration else _NONE if optional else _DEFAULT
        self._choices = [usual, *_NAMED, _PATH, _UPLOAD, _PASTE]
        self._uploads: TemporaryDirectory[str] | None = None
        self.menu = field(
            widgets.Dropdown,
            "Your own text" if optional else "Text",
            "What the methods learn from"
            if for_calibration
            else "A further column, beside the built-in kinds of text"
            if optional
            else "The default is WikiText-2, or else the built-in text",
            on_change,
            options=self._choices,
            value=first or usual,
        )
        self._path = field(widgets.Text, "Path", f"A file or a folder where the kernel runs. {_KINDS}", on_change)
        self._pasted = field(widgets.Textarea, "Your text", "Paste or type it here", on_change, rows=2)
        self._upload = Upload(
            description="Choose a file", tooltip="From this computer", accept=",".join(SUFFIXES + COMPRESSED)
        )
        self._digest = ""
        self.about = styled(widgets.HTML(markup.hint(_ABOUT_MIXTURE)), "grow")
        self._upload.observe(lambda _: self._note_upload(), "value")
        self._upload.observe(lambda _: on_change(), ["value", "status"])
        self._uploaded = widgets.HTML()
        self._column = field(
            widgets.Text, "Column", "The column or key that holds the text", on_change, placeholder="Find it for me"
        )
        self._inputs = {
            _PATH: styled(self._path, "grow"),
            _UPLOAD: styled(row(self._upload, self._uploaded), "tight", "grow"),
            _PASTE: self._pasted,
        }
        self._file = row(self._inputs[_PATH], self._inputs[_UPLOAD], self._column)
        self.details = column(self._file, self._pasted)

    @property
    def settings(self) -> Hashable:
        """What tells this choice of a text from any other."""
        choice, named = self.menu.value, self._column.value.strip()
        own = {_PATH: (self._path.value.strip(), named), _UPLOAD: (self._digest, named), _PASTE: self._pasted.value}
        return choice, own.get(choice)

    def adopt(self, name: str | None, path: str | None = None) -> None:
        """Show the text that a result names. One that only Python was given becomes an entry of the menu."""
        whole = (name or "").removeprefix("the start of ")
        known = next((choice for start, choice in _IN_RESULTS.items() if whole.startswith(start)), None)
        choice = self._choices[0] if name is None else known or (_PATH if path else name)
        if choice not in self.menu.options:
            self.menu.options = [*self._choices, choice]
        self.menu.value = choice
        if choice == _PATH:
            self._path.value, self._column.value = path, ""

    def refresh(self) -> None:
        show(self.about, self.menu.value == _MIXTURE)
        show(self.details, self.menu.value in self._inputs)
        show(self._file, self.menu.value in (_PATH, _UPLOAD))
        for choice, control in self._inputs.items():
            show(control, choice == self.menu.value)
        names = [upload["name"] for upload in self._upload.value]
        advice = f"{_KINDS}, up to {UPLOAD_BYTES // MEGABYTE} MB."
        self._uploaded.value = markup.hint(names[0] if names else self._upload.status or advice)

    def read(self) -> Any:
        """The `text` argument of a study's methods."""
        choice = self.menu.value
        if choice in _CORPORA:
            return _CORPORA[choice]
        if choice == _PATH and self._path.value.strip():
            return self._with_column(self._path.value.strip())
        if choice == _PASTE and self._pasted.value.strip():
            return [self._pasted.value]
        if choice == _UPLOAD and self._upload.value:
            upload = self._upload.value[0]
            return TextFile(upload["name"], upload["content"], self._column.value.strip() or None)
        if choice == _UPLOAD and self._upload.status:
            raise TextError(self._upload.status)
        if choice in self._inputs:
            raise TextError("No text is given yet.", f"Fill in “{choice}”, or choose another text.")
        raise TextError(f"The study has only the name of {choice}.", "Give it again, or choose another text.")

    def as_python(self) -> Any:
        """What stands for the text in a line of Python. An upload is put on disk for as long as this control lives."""
        text = self.read()
        if not isinstance(text, TextFile):
            return text
        self._uploads = self._uploads or TemporaryDirectory(prefix="qworkbench-upload-")
        path = Path(self._uploads.name, self._digest[:12], Path(text.name).name.replace("#", "-").lstrip(".") or "text")
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(text.data)
        return self._with_column(str(path))

    @property
    def is_given(self) -> bool:
        try:
            self.read()
        except TextError:
            return False
        return True

    def _note_upload(self) -> None:
        files = self._upload.value
        self._digest = sha256(files[0]["content"]).hexdigest() + files[0]["name"] if files else ""

    def _with_column(self, file: str) -> str:
        return f"{file}#{named}" if (named := self._column.value.strip()) else file


NO_TEXT = "# Give a text first."


def length_field(label: str, tooltip: str, context: int | None, on_change: Action) -> widgets.Dropdown:
    """A menu of the window lengths that a model can take, set to 512 or the longest below that."""
    longest = min(context or _LENGTHS[-1], _LENGTHS[-1])
    lengths = [*(length for length in _LENGTHS if length < longest), longest]
    options = [(f"{length:,} tokens", length) for length in lengths]
    return field(widgets.Dropdown, label, tooltip, on_change, options=options, value=min(512, longest))
