"""The controls that choose a text, for calibration and for perplexity."""

from pathlib import Path
from typing import Any

import ipywidgets as widgets

from qworkbench.errors import TextError
from qworkbench.text.sources import TextFile
from qworkbench.widgets import markup
from qworkbench.widgets.controls import Action, column, field, show, styled

_CORPORA = {"Default text": None, "WikiText-2": "wikitext2", "Built-in text": "builtin"}
_PATH, _UPLOAD, _PASTE = "A file, by path", "Upload a file", "Paste text"
_LENGTHS = (32, 64, 128, 256, 512, 1024, 2048, 4096)


class TextSource:
    """`menu` goes in a row of settings, and `details`, which depends on the choice, under it."""

    def __init__(self, on_change: Action, first: str = "Default text") -> None:
        self.menu = field(
            widgets.Dropdown,
            "Text",
            "The default is WikiText-2, or failing that the built-in text. A chat model also calibrates on a few chats",
            on_change,
            options=[*_CORPORA, _PATH, _UPLOAD, _PASTE],
            value=first,
        )
        self._path = field(widgets.Text, "Path", "A .txt, .md, .json or .jsonl file where the kernel runs", on_change)
        self._pasted = field(widgets.Textarea, "Your text", "Paste or type it here", on_change, rows=5)
        self._upload = widgets.FileUpload(
            description="Choose a file", icon="", tooltip="From this computer", accept=".txt,.md,.json,.jsonl"
        )
        self._upload.observe(lambda _: on_change(), "value")
        self._uploaded = widgets.HTML()
        self._inputs = {
            _PATH: self._path,
            _UPLOAD: styled(widgets.Box([self._upload, self._uploaded]), "row", "tight"),
            _PASTE: self._pasted,
        }
        self.details = column(*self._inputs.values())

    def refresh(self) -> None:
        show(self.details, self.menu.value in self._inputs)
        for choice, control in self._inputs.items():
            show(control, choice == self.menu.value)
        names = [upload["name"] for upload in self._upload.value]
        advice = "A .txt, .md, .json or .jsonl file. Jupyter takes up to 10 MB; give a larger one by path."
        self._uploaded.value = markup.hint(names[0] if names else advice)

    def read(self) -> Any:
        """The `text` argument of a study's methods."""
        choice = self.menu.value
        if choice in _CORPORA:
            return _CORPORA[choice]
        if choice == _PATH and self._path.value.strip():
            return Path(self._path.value.strip()).expanduser()
        if choice == _PASTE and self._pasted.value.strip():
            return [self._pasted.value]
        if choice == _UPLOAD and self._upload.value:
            upload = self._upload.value[0]
            return TextFile(upload["name"], bytes(upload["content"]))
        raise TextError("No text is given yet.", f"Fill in “{choice}”, or choose another text.")

    def as_python(self) -> Any:
        """What stands for the text in the line of Python. An upload is named as a file."""
        choice = self.menu.value
        if choice == _UPLOAD:
            return self._upload.value[0]["name"] if self._upload.value else "your-file.txt"
        if choice == _PASTE:
            return [self._pasted.value]
        return self._path.value.strip() if choice == _PATH else _CORPORA[choice]


def length_field(label: str, tooltip: str, context: int | None, on_change: Action) -> widgets.Dropdown:
    """A menu of the window lengths that a model can take, set to 512 or the longest below that."""
    longest = min(context or _LENGTHS[-1], _LENGTHS[-1])
    lengths = [*(length for length in _LENGTHS if length < longest), longest]
    options = [(f"{length:,} tokens", length) for length in lengths]
    return field(widgets.Dropdown, label, tooltip, on_change, options=options, value=min(512, longest))
