"""Read a GGUF file's header, within limits. The `gguf` package's reader has none, and takes seconds."""

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from qworkbench.core.errors import CheckpointError, first_line

GGUF_FILE = "model.gguf"  # what a file of ours is called, unless it is given a name
MOST_HEADER_BYTES = 128 * 2**20
MOST_KEYS = 4096
MOST_TENSORS = 32768
MOST_ITEMS = 2**22  # in all the arrays together. The largest vocabularies have a quarter of that

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9


@dataclass(frozen=True)
class Entry:
    """A tensor in the file. Its shape is in torch's order, and `start` counts from the file's first byte."""

    path: Path
    type: int
    shape: tuple[int, ...]
    start: int
    size: int

    def read(self) -> Tensor:
        """Its bytes, with a row for each of its rows."""
        data = np.fromfile(self.path, np.uint8, self.size, offset=self.start)
        return torch.from_numpy(data).view(*self.shape[:-1], -1)


def read_header(path: Path) -> tuple[dict[str, Any], dict[str, Entry]]:
    try:
        with path.open("rb") as file:
            return _Parser(file, path).header()
    except (OSError, ValueError) as error:
        raise CheckpointError(
            f"{path} cannot be read as GGUF: {getattr(error, 'strerror', None) or first_line(error)}.",
            "Fetch it again.",
        ) from error


class _Parser:
    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file, self._path, self._place, self._items = file, path, 0, 0

    def header(self) -> tuple[dict[str, Any], dict[str, Entry]]:
        from gguf import GGML_QUANT_SIZES

        if self._bytes(4) != b"GGUF" or self._number("I") not in (2, 3):
            raise ValueError("it does not begin as a little-endian file of version 2 or 3 does")
        tensors, keys = (
            _within(self._number("Q"), MOST_TENSORS, "tensors"),
            _within(self._number("Q"), MOST_KEYS, "keys"),
        )
        metadata = {self._string(): self._value(self._number("I")) for _ in range(keys)}
        listed = [(self._string(), self._shape(), self._number("I"), self._number("Q")) for _ in range(tensors)]

        alignment, length = metadata.get("general.alignment", 32), self._path.stat().st_size
        if not isinstance(alignment, int) or alignment < 1:
            raise ValueError(f"its alignment is {alignment!r}")
        data, entries = self._place + -self._place % alignment, {}
        for name, shape, kind, offset in listed:
            if kind not in GGML_QUANT_SIZES:
                raise ValueError(f"{name} is of the unknown type {kind}")
            block, block_bytes = GGML_QUANT_SIZES[kind]
            if not shape or not all(shape) or shape[-1] % block:
                raise ValueError(f"the rows of {name} are not whole blocks")
            entries[name] = Entry(self._path, kind, shape, data + offset, math.prod(shape) // block * block_bytes)
        if len(metadata) < keys or len(entries) < tensors:
            raise ValueError("it gives a name twice")
        ends = [entry.start + entry.size for entry in entries.values()]
        if max([data + sum(entry.size for entry in entries.values()), *ends]) > length:
            raise ValueError("it is cut short, or its tensors overlap")
        return metadata, entries

    def _bytes(self, count: int) -> bytes:
        self._place = _within(self._place + count, MOST_HEADER_BYTES, "bytes of header")
        if len(found := self._file.read(count)) < count:
            raise ValueError("it is cut short")
        return found

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._bytes(struct.calcsize(f"<{code}")))[0]

    def _string(self) -> str:
        return self._bytes(int.from_bytes(self._bytes(8), "little")).decode("utf-8", errors="replace")

    def _shape(self) -> tuple[int, ...]:
        return tuple(reversed([self._number("Q") for _ in range(_within(self._number("I"), 4, "dimensions"))]))

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._string()
        if kind in _NUMBERS:
            return self._number(_NUMBERS[kind])
        if kind != _ARRAY:
            raise ValueError(f"a value is of the unknown type {kind}")
        kind, count = self._number("I"), self._number("Q")
        self._items = _within(self._items + count, MOST_ITEMS, "items in its arrays")
        if kind == _STRING:
            return [self._string() for _ in range(count)]
        if kind not in _NUMBERS:
            raise ValueError("an array holds neither numbers nor strings")
        layout = f"<{count}{_NUMBERS[kind]}"
        return list(struct.unpack(layout, self._bytes(struct.calcsize(layout))))


def _within(count: int, most: int, what: str) -> int:
    if count > most:
        raise ValueError(f"it has {count:,} {what}, and the limit is {most:,}")
    return count
