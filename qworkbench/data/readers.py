"""The records in one file, whatever its format. It is read only as far as they are asked for."""

import bz2
import gzip
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import PurePath
from typing import IO, Any

from qworkbench.core.errors import TextError, first_line
from qworkbench.core.files import CHUNK, decoded, json_decoder, json_error, plain_key
from qworkbench.data.records import KNOWN_COLUMNS, RECORD_CHARACTERS, from_arrow, too_long
from qworkbench.data.tables import table_rows

PLAIN = (".txt", ".md", ".text", ".markdown", ".rst", ".raw")
JSON = (".json", ".jsonl", ".ndjson")
TABLES = (".csv", ".tsv")
COLUMNAR = (".parquet", ".arrow")
COMPRESSED = (".gz", ".zst", ".zstd", ".bz2", ".xz")
SUFFIXES = PLAIN + JSON + TABLES + COLUMNAR
# Read as plain text, these would calibrate on their markup without a word of complaint.
_UNREAD = (".zip", ".tar", ".tgz", ".pdf", ".doc", ".docx", ".xls", ".xlsx", ".rtf", ".pkl", ".pt", ".npy")
_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {rb"\x1f\x8b": gzip.open, rb"BZh[1-9]1AY&SY": bz2.open}
_UNPACKERS |= {rb"\xfd7zXZ": lzma.open, rb"\(\xb5/\xfd|P\*M\x18": lambda stream: _open_zstd(stream)}
DOCUMENT_CHARACTERS = 16_000_000
BATCH_ROWS = 256
_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined end to end keep their byte-order marks


def format_of(name: str) -> str:
    """The suffix that tells a file's format, which is not that of its compression."""
    path = PurePath(name.lower())
    return PurePath(path.stem).suffix if path.suffix in COMPRESSED else path.suffix


def file_records(stream: IO[bytes], name: str, column: str | None, notify: Callable[[str], None]) -> Iterator[Any]:
    suffix = format_of(name)
    if suffix in _UNREAD:
        raise TextError(f"{name} is a {suffix} file, which is not read.", "Save it as .txt, .jsonl, .csv or .parquet.")
    start = stream.peek(64)  # type: ignore[attr-defined]
    if start.startswith(b"version https://git-lfs"):
        raise TextError(f"{name} is only a Git LFS pointer.", "Run `git lfs pull` in its folder.")
    damage: tuple[type[Exception], ...] = (OSError, EOFError, ValueError, OverflowError, zlib.error, lzma.LZMAError)
    try:
        if suffix in COLUMNAR:
            from pyarrow import ArrowException  # only when needed, since pyarrow takes 25 MB

            damage += (ArrowException,)
            yield from _columnar(stream, name, column)
            return
        # By what the file holds, since a browser may unpack a download and leave its name.
        stream = next((unpack(stream) for mark, unpack in _UNPACKERS.items() if re.match(mark, start)), stream)
        pieces = decoded(stream, name, notify)
        first = next(pieces, "")
        pieces = filter(None, chain([first], pieces))
        if suffix in TABLES:
            yield from table_rows(pieces, name, column, notify)
        elif suffix in JSON or (suffix not in PLAIN and first.startswith('{"')):
            yield from _JsonText(pieces, name).values(may_be_array=suffix == ".json")
        else:  # one document, unless it is too long to hold at once
            yield from iter(lambda: "".join(islice(pieces, 1 + DOCUMENT_CHARACTERS // CHUNK)), "")
    except damage as error:
        cause = f"{name} is damaged or cut short: {first_line(error).split('. ')[0]}."
        raise TextError(cause, "Fetch it again. If it is in a cache, delete it first.") from error


def _open_zstd(stream: IO[bytes]) -> IO[bytes]:
    from pyarrow import CompressedInputStream

    return CompressedInputStream(stream, "zstd")


def _columnar(stream: IO[bytes], name: str, column: str | None) -> Iterator[dict[str, Any]]:
    from pyarrow import ipc, parquet

    if format_of(name) == ".parquet":
        file = parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        names = file.schema_arrow.names
        # The other columns may hold images, so they are read only if there is a choice to be made.
        found = plain_key(column or "text") in map(plain_key, names)
        chosen = [each for each in names if not found or plain_key(each) in (*KNOWN_COLUMNS, plain_key(column))]
        batches = file.iter_batches(BATCH_ROWS, columns=chosen, use_threads=False)
    elif stream.peek(6).startswith(b"ARROW1"):  # type: ignore[attr-defined]
        file = ipc.open_file(stream)
        batches = map(file.get_batch, range(file.num_record_batches))
    else:
        batches = ipc.open_stream(stream)
    for batch in batches:
        batch.validate(full=True)
        for start in range(0, len(batch), BATCH_ROWS):
            yield from (from_arrow(row, batch.schema) for row in batch.slice(start, BATCH_ROWS).to_pylist())


class _JsonText:
    """JSON values one after another, so that an array of any length takes no more memory than its longest item."""

    def __init__(self, pieces: Iterator[str], name: str) -> None:
        self._pieces, self._name, self._decoder = pieces, name, json_decoder(name)
        self._text, self._at, self._line = "", 0, 1

    def values(self, may_be_array: bool) -> Iterator[Any]:
        try:
            if may_be_array and self._take("["):
                more = self._next_mark() != "]"
                while more:
                    yield self._value()
                    more = self._take(",")
                if not self._take("]") or self._next_mark():
                    raise json.JSONDecodeError("Expecting one list, with commas between items", self._text, self._at)
            while self._next_mark():
                yield self._value()
        except (RecursionError, ValueError) as error:
            raise json_error(error, self._name, self._line) from error

    def _take(self, mark: str) -> bool:
        is_next = self._next_mark() == mark
        self._at += is_next
        return is_next

    def _next_mark(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while (end := _SPACE.match(self._text, self._at).end()) == len(self._text) and self._read_more():  # type: ignore[union-attr]
            pass
        self._at = end
        return self._text[end : end + 1]

    def _value(self) -> Any:
        self._next_mark()
        while True:
            # Near the end of what has been read, a value or an error may only be the start of something longer.
            near_end = len(self._text) - 16
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
                if end < near_end or not self._read_more():
                    self._at = end
                    return value
            except json.JSONDecodeError as error:
                if not ((error.pos >= near_end or error.msg.startswith("Unterminated")) and self._read_more()):
                    raise

    def _read_more(self) -> bool:
        """At least as much again as is waiting, so that a long value is not parsed over and over."""
        if (waiting := len(self._text) - self._at) > RECORD_CHARACTERS:
            raise too_long(self._name)
        if more := "".join(islice(self._pieces, 1 + min(waiting, RECORD_CHARACTERS - waiting) // CHUNK)):
            self._line += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
