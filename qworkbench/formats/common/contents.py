"""Tell the files that a save wrote from those that the user has since added or edited, and keep the user's."""

import filecmp
import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from qworkbench.core.files import read_json
from qworkbench.formats.common.provenance import CARD_FILE, PROVENANCE_FILE

STUDY_FILE = "study.json"
WEIGHTS = (".safetensors", ".gguf")


def record_in(folder: Path) -> str | None:
    """The name of the file in which a save of ours lists what it wrote. None if the folder is not ours."""
    for name in (PROVENANCE_FILE, STUDY_FILE):
        content = read_json(folder / name) if (folder / name).is_file() else None
        if isinstance(content, dict) and "made_with" in content and content.get("files"):
            return name
    return None


def list_files(folder: Path, record: str) -> None:
    """Put the name and the hash of every file into the record."""
    content = read_json(folder / record)
    content["files"] = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    content["hashes"] = {
        name: _own_hash(content) if name == record else _hash(folder / name) for name in content["files"]
    }
    (folder / record).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def edited_files(folder: Path) -> list[str]:
    """Those of a checkpoint that are not as the save wrote them. A record that has no hashes cannot tell."""
    content = read_json(record := folder / PROVENANCE_FILE)
    return [
        name
        for name in content["files"]
        if "hashes" in content and not _is_as_written(folder / name, name, record, content)
    ]


def with_hashes(content: dict[str, Any], rewritten: Mapping[str, bytes]) -> bytes:
    """The record of a copy of a checkpoint, in which some files are written anew."""
    if "hashes" in content:
        hashes = {name: hashlib.sha256(data).hexdigest() for name, data in rewritten.items()}
        content = content | {"hashes": content["hashes"] | hashes | {PROVENANCE_FILE: _own_hash(content)}}
    return (json.dumps(content, indent=2) + "\n").encode()


def hand_over(old: Path, new: Path) -> list[str]:
    """Move the user's files from one save into the next. Returns the new names of those that were in the way."""
    record = record_in(old)
    content = read_json(old / record) if record else {"files": []}
    listed, renamed = set(content["files"]), []
    inner = {old / parent for name in listed for parent in Path(name).parents}
    # The record goes last, so that a move that is stopped halfway can be taken up again.
    for entry in sorted(_entries(old, inner), key=lambda entry: entry == old / str(record)):
        target = new / (name := entry.relative_to(old).as_posix())
        if entry.is_file() and not entry.is_symlink():
            is_ours = record and name in listed and _is_as_written(entry, name, old / record, content)
            if is_ours or (target.is_file() and filecmp.cmp(entry, target, shallow=False)):
                continue
        # A file of the old save is set aside even if the new has none of its name, since a reader might heed it.
        while target.exists() or (name in listed and target == new / name):
            target = target.with_name(f"{target.name}.kept")
        target.parent.mkdir(parents=True, exist_ok=True)
        entry.rename(target)
        renamed += [target.relative_to(new).as_posix()] if target != new / name else []
    return renamed


def _entries(folder: Path, inner: set[Path]) -> Iterator[Path]:
    """A folder of the user's own is one entry."""
    for entry in sorted(folder.iterdir()):
        yield from _entries(entry, inner) if entry in inner and entry.is_dir() and not entry.is_symlink() else [entry]


def _is_as_written(file: Path, name: str, record: Path, content: dict[str, Any]) -> bool:
    if "hashes" in content:
        return bool(content["hashes"].get(name) == (_own_hash(content) if file == record else _hash(file)))
    # Without hashes, anything small may have been edited. Weights are too large to keep on a doubt.
    if file.suffix in WEIGHTS:
        return file.stat().st_mtime_ns <= record.stat().st_mtime_ns
    return name == CARD_FILE and content.get("card_hash") == _hash(file)


def _hash(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _own_hash(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps({**content, "hashes": None}, sort_keys=True).encode()).hexdigest()
