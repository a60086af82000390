"""Work out what the user means by a text: a corpus name, a file, a folder, a data set, strings, chats or token ids."""

import io
import os
import re
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import IO, Any

from qworkbench.core.errors import TextError, choices, warn
from qworkbench.core.files import MEGABYTE, expanded, open_bytes, plain_key
from qworkbench.data import web_corpora
from qworkbench.data.builtin import HELD_OUT_EVERY, read_builtin
from qworkbench.data.conversations import Message
from qworkbench.data.folders import choose_split, files_in, saved_as, split_in
from qworkbench.data.readers import BATCH_ROWS, file_records
from qworkbench.data.records import FORMS, Item, from_arrow, items, kind_of
from qworkbench.data.wikitext import RAW_FILES, WikiTextUnavailable, as_row, wikitext_rows

CORPORA = ("mixture", "wikitext2", "c4", "pileval", "builtin")
UPLOAD_BYTES = 100 * MEGABYTE
# Towards what is read of a large corpus, a token counts as 4 characters, and a tiny record as 16.
PER_TOKEN, PER_RECORD = 4, 16


@dataclass(frozen=True)
class TextFile:
    """A file that is in memory, such as an upload."""

    name: str
    data: bytes
    column: str | None = None


@dataclass(frozen=True)
class Corpus:
    """Exactly one of `text`, `chats` and `ids` is filled."""

    name: str
    text: str = ""
    chats: tuple[list[Message], ...] = ()
    ids: tuple[list[int], ...] = ()
    notices: tuple[str, ...] = ()


def is_mixture(source: Any) -> bool:
    """Whether a calibration's source means the mixture, which is also the default."""
    return source is None or (isinstance(source, str) and plain_key(source) == "mixture")


def open_corpus(source: Any, for_calibration: bool, most: int | None = None) -> Corpus:
    """Up to `most` characters. A corpus with splits has one for calibration and another for evaluation."""
    reading = _Reading(for_calibration)
    held: list[Any] = []
    length, is_cut = 0, False
    with closing(reading.items(source)) as stream:
        for item in stream:
            if is_cut := most is not None and length >= most:
                break
            held.append(item)
            length += max(PER_RECORD, _length(item))
            if most is not None and isinstance(item, str) and len(item) > most:
                break
    text = "\n\n".join(held) if (kind := kind_of(held[0])) == "text" else ""
    chats, ids = (tuple(held) if kind == each else () for each in ("chats", "token ids"))
    is_cut |= most is not None and len(text) > most
    if is_cut and not reading.is_endless:
        reading.notify(f"Only the start of {reading.name} is read: about {most:,} characters.")
    name = f"the start of {reading.name}" if is_cut else reading.name
    return Corpus(name, text[:most], chats, ids, tuple(reading.notices))


def documents(source: Any, for_calibration: bool, name: str | None = None) -> Iterator[str]:
    """Each row, record or text file of a source, read when it is asked for. A chat is its messages, one on each line.

    Joined by blank lines they make the text that `open_corpus` gives, so WikiText's empty rows are among them.
    `name` says which corpus a file or folder is a copy of, such as "wikitext2". Notices are given as warnings.
    """
    reading = _Reading(for_calibration, name or "")
    told = 0
    with closing(reading.items(source)) as stream:
        for item in stream:
            warn(reading.notices[told:])
            told = len(reading.notices)
            if kind_of(item) == "token ids":
                raise TextError(f"{reading.name} holds token ids, and text is needed here.", "Give the text itself.")
            yield item if isinstance(item, str) else "\n".join(message["content"] for message in item)  # type: ignore[index]


def _length(item: Any) -> int:
    if kind_of(item) == "chats":
        return sum(len(message["content"]) for message in item)
    return len(item) * (1 if isinstance(item, str) else PER_TOKEN)


class _Reading:
    """One pass through a source. Its name and its notices are learnt on the way."""

    def __init__(self, for_calibration: bool, copy_of: str = "") -> None:
        self._for_calibration, self._copy_of = for_calibration, copy_of
        self.name, self.is_endless = "the text given", False
        self.notices: list[str] = []

    def notify(self, notice: str) -> None:
        if notice not in self.notices and len(self.notices) < 10:  # a folder may have one for each of its files
            self.notices.append(notice)

    def items(self, source: Any) -> Generator[Item, None, None]:
        is_empty = True
        for item in self._open(source):
            is_empty = is_empty and item == ""
            yield item
        if is_empty and isinstance(source, str | PathLike | TextFile):
            raise TextError(f"{self.name} is empty of text.", "Give a file, or name a column, with some text in it.")
        if is_empty:
            raise TextError(f"There is nothing in {self.name}.", "Give some text.")

    def _open(self, source: Any) -> Iterable[Item]:
        if source is None and not self._for_calibration:
            return self._default_to_score()
        if is_mixture(source):
            raise TextError("The mixture is only for calibration.", "Give wikitext2, builtin or a file.")
        if isinstance(source, str) and (named := plain_key(source)) in CORPORA:
            return {"wikitext2": self._wikitext, "builtin": self._builtin}.get(named, lambda: self._web_corpus(named))()
        if isinstance(source, str | PathLike):
            return self._path(*_path_and_column(source))
        if isinstance(source, TextFile):
            return self._upload(source)
        return self._object(source)

    def _default_to_score(self) -> Iterable[Item]:
        try:
            return self._wikitext()
        except WikiTextUnavailable:
            self.notify(
                "WikiText-2 is out of reach, so the built-in text is used, and figures will "
                "not match published ones. Connect to the network or set QWORKBENCH_WIKITEXT2 to change that."
            )
            return self._builtin()

    def _wikitext(self, folder: Path | None = None) -> Iterable[Item]:
        split, rows = wikitext_rows(self._for_calibration, folder)
        self.name = f"WikiText-2 {split}"
        return rows

    def _builtin(self) -> Iterable[Item]:
        part = "calibration part" if self._for_calibration else "held-out part, model-written"
        self.name = f"the built-in text ({part})"
        return read_builtin(self._for_calibration).split("\n\n")

    def _web_corpus(self, named: str) -> Iterator[Item]:
        files = web_corpora.C4 if named == "c4" else web_corpora.PILEVAL
        file, is_shared = files[0 if self._for_calibration else 1], files[0].path == files[1].path
        self.name, self.is_endless = file.name, True
        with web_corpora.opened(file) as stream:
            for index, item in enumerate(self._file(stream, file.path, "text")):
                if not is_shared or (index % HELD_OUT_EVERY < HELD_OUT_EVERY - 1) == self._for_calibration:
                    yield item

    def _path(self, path: Path, column: str | None) -> Iterator[Item]:
        paths, split = [path], None
        if path.is_dir():
            if any((path / name).is_file() for name in RAW_FILES.values()):
                yield from self._wikitext(path)
                return
            paths, split = files_in(path, self._for_calibration, self.notify)
        self.name = " ".join(filter(None, [path.name or path.resolve().name, split, column and f"({column})"]))
        kind = None
        for each in paths:
            name = str(each.relative_to(path)) if each != path else path.name
            self._copy_of = self._copy_of or saved_as(each)
            with open_bytes(each) as stream:
                for item in self._file(stream, name, column):
                    if kind_of(item) != (kind := kind or kind_of(item)):
                        raise TextError(
                            f"In {self.name}, {name} holds {kind_of(item)}, and the files before it hold {kind}.",
                            "Give a folder of one kind.",
                        )
                    yield item

    def _upload(self, file: TextFile) -> Iterator[Item]:
        self.name = f"{file.name} ({file.column})" if file.column else file.name
        if len(file.data) > UPLOAD_BYTES:
            raise TextError(f"{file.name} is over the limit of {UPLOAD_BYTES // MEGABYTE} MB.", "Give it by its path.")
        return self._file(io.BufferedReader(io.BytesIO(file.data)), file.name, file.column)

    def _file(self, stream: IO[bytes], name: str, column: str | None) -> Iterator[Item]:
        records = file_records(stream, name, column, self.notify)
        if name not in RAW_FILES.values():
            return self._records(records, name, column)
        if self._for_calibration and name == RAW_FILES["test"]:
            self.notify("This is WikiText-2's test split: calibrating on it flatters every score measured on it.")
        return (as_row(line) for text in records for line in io.StringIO(text))

    def _object(self, source: Any) -> Iterator[Item]:
        """`datasets`, pandas and pyarrow are known by what their objects can do, so none has to be imported here."""
        if isinstance(source, Mapping) and (hasattr(source, "column_names") or (source and all(map(split_in, source)))):
            split = choose_split(list(source), self._for_calibration, "The data set")
            source, self.name = source[split], f"the {split} split given"
        self._copy_of = self._copy_of or str(getattr(source, "config_name", ""))
        is_arrow = type(source).__module__.startswith(("datasets", "pyarrow"))
        if hasattr(source, "itertuples"):
            names, is_arrow = list(source.columns), any("pyarrow" in str(kind) for kind in source.dtypes)
            source = (dict(zip(names, row, strict=True)) for row in source.itertuples(index=False, name=None))
        elif hasattr(source, "to_batches"):
            batches, is_arrow = source.to_batches(BATCH_ROWS), False  # only here is the schema at hand
            source = (from_arrow(row, batch.schema) for batch in batches for row in batch.to_pylist())
        elif hasattr(source, "to_pylist"):
            source = source.to_pylist()
        elif isinstance(source, Mapping) or getattr(source, "ndim", None) == 0:
            source = [source]
        elif isinstance(source, bytes | io.IOBase) or not isinstance(source, Iterable):
            raise TextError(f"{self.name.capitalize()} is not a list or a path.", FORMS)
        return self._records(map(from_arrow, source) if is_arrow else source, self.name, None)

    def _records(self, records: Iterable[Any], name: str, column: str | None) -> Iterator[Item]:
        if not plain_key(self._copy_of).startswith("wikitext"):
            yield from items(records, name, column, self.notify)
            return
        for record in records:  # the papers keep WikiText's empty rows
            row = record.get("text") if isinstance(record, Mapping) else record
            yield from [as_row(row)] if isinstance(row, str) else items([record], name, column, self.notify)


def _path_and_column(source: str | PathLike[str]) -> tuple[Path, str | None]:
    """A column is named after a #, unless that is part of the file's own name."""
    given = str(source)
    before, _, column = given.rpartition("#")
    for path, named in [(given, None), (before, column.strip() or None)]:
        if path and os.path.exists(expanded(path)):  # noqa: PTH110 (Path.exists raises if a paragraph is given)
            return expanded(path), named
    remedy = choices(given, CORPORA) if re.fullmatch(r"[\w-]{1,20}", given) else "Check the path."
    raise TextError(
        f"{given[:200]!r} is neither a corpus nor a file.", f"{remedy} To pass the text itself, put it in a list."
    )
