"""Fill a folder out of sight, and put it in place only when it is whole."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from qworkbench.errors import CheckpointError, first_line


def check_destination(folder: Path, source: Path | None, overwrite: bool) -> Path:
    """Refuse whatever would lose the user's files. Returns the folder's real path."""
    real, another = folder.expanduser().resolve(), "Choose another folder."
    if source is not None and source.is_relative_to(real):
        raise CheckpointError(f"{folder} holds the model that this one came from.", another)
    if Path.cwd().is_relative_to(real):
        raise CheckpointError(f"{folder} is the working directory, or holds it.", "Name a new folder inside it.")
    nearest = next(path for path in (real, *real.parents) if path.exists())
    if not nearest.is_dir():
        raise CheckpointError(f"{nearest} is a file.", another)
    if real.is_dir() and any(real.iterdir()):
        if not (real / "config.json").is_file():
            raise CheckpointError(f"{folder} holds files that are not a checkpoint, so it is never replaced.", another)
        if not overwrite:
            raise CheckpointError(f"{folder} exists.", "Choose another, or pass overwrite=True (--overwrite).")
    return real


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yield an empty folder beside `folder`, which takes its place if the block ends without an error."""
    tag = uuid.uuid4().hex[:8]
    new, old = (folder.with_name(f".{folder.name}.{tag}.{age}") for age in ("new", "old"))
    try:
        new.mkdir(parents=True)
        yield new
        if folder.exists():
            folder.rename(old)
        new.rename(folder)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(
            f"{folder} could not be written: {first_line(error)}.",
            "Nothing was changed. Free some space, or choose another folder.",
        ) from error
    finally:
        if old.exists() and not folder.exists():
            old.rename(folder)
        shutil.rmtree(new, ignore_errors=True)
        shutil.rmtree(old, ignore_errors=True)
