"""The controls that choose a text, for calibration and for perplexity."""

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
_ABOUT_MIXTURE = (
    "Model-written prose, mathematics, chats and 18 other languages, with code from the installed packages."
)
_PATH, _UPLOAD, _PASTE = "A file, by path", "Upload a file", "Paste text"
_KINDS = "Text, JSON, JSON Lines, CSV, TSV or parquet, compressed or not"
_LENGTHS = (32, 64, 128, 256, 512, 1024, 2048, 4096)


class TextSource:
    """`menu` goes in a row of settings, and `details`, which depends on the choice, under it."""

    def __init__(
        self, on_change: Action, *, for_calibration: bool, first: str | None = None, optional: bool = False
    ) -> None:
        usual = _MIXTURE if for_calibration else _NONE if optional else _DEFAULT
        self.menu = field(
            widgets.Dropdown,
            "Your own text" if optional else "Text",
            "What the methods learn from"
            if for_calibration
            else "A further column, beside the built-in kinds of text"
            if optional
            else "The default is WikiText-2, or else the built-in text",
            on_change,
            options=[usual, *_NAMED, _PATH, _UPLOAD, _PASTE],
            value=first or usual,
        )
        self._about = widgets.HTML(markup.hint(_ABOUT_MIXTURE))
        self._path = field(widgets.Text, "Path", f"A file or a folder where the kernel runs. {_KINDS}", on_change)
        self._pasted = field(widgets.Textarea, "Your text", "Paste or type it here", on_change, rows=5)
        self._upload = Upload(
            description="Choose a file", tooltip="From this computer", accept=",".join(SUFFIXES + COMPRESSED)
        )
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
        self.details = column(self._about, self._file, self._pasted)

    def refresh(self) -> None:
        show(self.details, self.menu.value in (_MIXTURE, *self._inputs))
        show(self._about, self.menu.value == _MIXTURE)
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
            return self.as_python()
        if choice == _PASTE and self._pasted.value.strip():
            return [self._pasted.value]
        if choice == _UPLOAD and self._upload.value:
            upload = self._upload.value[0]
            return TextFile(upload["name"], upload["content"], self._column.value.strip() or None)
        if choice == _UPLOAD and self._upload.status:
            raise TextError(self._upload.status)
        raise TextError("No text is given yet.", f"Fill in “{choice}”, or choose another text.")

    def as_python(self) -> Any:
        """What stands for the text in the line of Python. An upload is named as a file."""
        choice = self.menu.value
        if choice in _CORPORA:
            return _CORPORA[choice]
        if choice == _PASTE:
            return [self._pasted.value]
        uploaded = self._upload.value[0]["name"] if self._upload.value else "your-file.txt"
        file, named = self._path.value.strip() if choice == _PATH else uploaded, self._column.value.strip()
        return f"{file}#{named}" if named else file


def length_field(label: str, tooltip: str, context: int | None, on_change: Action) -> widgets.Dropdown:
    """A menu of the window lengths that a model can take, set to 512 or the longest below that."""
    longest = min(context or _LENGTHS[-1], _LENGTHS[-1])
    lengths = [*(length for length in _LENGTHS if length < longest), longest]
    options = [(f"{length:,} tokens", length) for length in lengths]
    return field(widgets.Dropdown, label, tooltip, on_change, options=options, value=min(512, longest))
