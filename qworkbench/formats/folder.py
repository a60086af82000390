"""Fill a folder out of sight, and put it in place only when it is whole. Only files that we wrote are ever deleted."""

import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from qworkbench.errors import CheckpointError, first_line
from qworkbench.files import expanded, read_json
from qworkbench.formats.provenance import CARD_FILE, PROVENANCE_FILE, card_hash

_ANOTHER = "Choose another folder."


def check_destination(folder: Path, source: Path | None, overwrite: bool, record: str = PROVENANCE_FILE) -> Path:
    """Refuse whatever would lose the user's files, or would fail after the work. Returns the folder's real path.

    `record` is the file in which this kind of folder lists what we wrote.
    """
    with _explaining(folder):
        real = expanded(folder).resolve()
        if source is not None and source.is_relative_to(real):
            raise CheckpointError(f"{folder} holds the model that this one came from.", _ANOTHER)
        if Path.cwd().is_relative_to(real):
            raise CheckpointError(f"{folder} is the working directory, or holds it.", "Name a new folder inside it.")
        nearest = next(path for path in (real, *real.parents) if path.exists())
        if not nearest.is_dir():
            raise CheckpointError(f"{nearest} is a file.", _ANOTHER)
        if real.is_dir() and any(real.iterdir()):
            if not _files_written(real, record):
                kind = "checkpoint" if record == PROVENANCE_FILE else Path(record).stem
                raise CheckpointError(f"{folder} is not a {kind} saved here, so it is never replaced.", _ANOTHER)
            if not overwrite:
                raise CheckpointError(f"{folder} exists.", "Choose another, or pass overwrite=True (--overwrite).")
        tempfile.TemporaryDirectory(dir=real.parent if nearest == real else nearest, prefix=".").cleanup()
    return real


@contextmanager
def staged(folder: Path, record: str = PROVENANCE_FILE) -> Iterator[Path]:
    """Yield an empty folder beside `folder`, which takes its place if the block ends without an error."""
    tag = uuid.uuid4().hex[:8]
    new, old = (folder.with_name(f".{folder.name[:40]}.{tag}.{age}") for age in ("new", "old"))
    with _explaining(folder):
        try:
            new.mkdir(parents=True)
            yield new
            if folder.exists():
                folder.rename(old)
            new.rename(folder)
        finally:
            shutil.rmtree(new, ignore_errors=True)
            if old.exists() and not folder.exists():
                old.rename(folder)
    if old.exists():
        _hand_over(old, folder, _files_written(old, record))


def _files_written(folder: Path, record: str) -> list[str]:
    """The files in a folder that a save of ours wrote; none if it is not ours."""
    content = read_json(folder / record) if (folder / record).is_file() else None
    if not isinstance(content, dict) or "made_with" not in content:
        return []
    return [
        name for name in content.get("files", []) if name != CARD_FILE or content.get("card_hash") == card_hash(folder)
    ]


def _hand_over(old: Path, folder: Path, ours: list[str]) -> None:
    """Delete the old checkpoint, and move whatever the user had put beside it into the new one."""
    try:
        inner = {old / Path(name).parent for name in ours}  # the folders whose contents are listed
        for entry in sorted(old.rglob("*")):
            if entry.parent in inner and entry.relative_to(old).as_posix() not in ours:
                target = folder / entry.relative_to(old)
                target.parent.mkdir(parents=True, exist_ok=True)
                while target.exists():
                    target = target.with_name(f"{target.name}.kept")
                entry.rename(target)
        shutil.rmtree(old)
    except (OSError, KeyboardInterrupt) as error:
        raise CheckpointError(
            f"{folder} was saved, but tidying up after the old checkpoint stopped: {first_line(error)}.",
            f"Any files of your own that are missing from it are in {old}.",
        ) from error


@contextmanager
def _explaining(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise CheckpointError(
            f"{folder} cannot be written: {getattr(error, 'strerror', None) or first_line(error)}.",
            "Nothing was changed. Free some space, or choose another folder.",
        ) from error
