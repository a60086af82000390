"""A model in several files, named as llama.cpp names them: model-00001-of-00003.gguf, and so on."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from qworkbench.core.errors import CheckpointError
from qworkbench.formats.gguf.header import Entry, read_header

PART_BYTES = 45 * 10**9  # of tensors in one file. The hub serves files of up to 50 GB
_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)


def first_part(name: str) -> str:
    """The file by which a model is named, given any of its files."""
    return _PART.sub(r"-00001-of-\2", name)


def whole_name(name: str) -> str:
    return _PART.sub("", name)


def part_names(name: str) -> list[str]:
    """All of a model's files, given any of them."""
    count = int(found[2]) if (found := _PART.search(name)) else 0
    return [_PART.sub(rf"-{number + 1:05}-of-\2", name) for number in range(count)] or [name]


def written_parts(path: Path) -> list[Path]:
    """The files that were written for this one name."""
    return sorted(each for each in path.parent.iterdir() if path.name in (each.name, whole_name(each.name)))


def read_parts(name: str, fetch: Callable[[str], Path]) -> tuple[dict[str, Any], dict[str, Entry]]:
    """The first file's keys, and the tensors of all. `fetch` gives a file by its name."""
    metadata, entries = read_header(fetch(first_part(name)))
    count = metadata.get("split.count") or 1
    names = part_names(name) if count != 1 else [name]
    if count != len(names):
        raise CheckpointError(
            f"{name} is one of {count} parts, and its name does not say so.",
            "Give the parts their names back, or join them with `llama-gguf-split --merge`.",
        )
    for number, other in enumerate(names[1:], 1):
        keys, more = read_header(fetch(other))
        if (keys.get("split.no"), keys.get("split.count")) != (number, count) or more.keys() & entries.keys():
            raise CheckpointError(f"{other} is not part {number + 1} of this model.", "Fetch all the parts again.")
        entries |= more
    return metadata, entries
