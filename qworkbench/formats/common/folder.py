"""Fill a folder out of sight, and put it in place only when it is whole. Only files that we wrote are ever deleted.

Beside `out`, a save keeps `.out.TAG.lock`, fills `.out.TAG.new`, and moves what it replaces to `.out.TAG.old`. The
system lets go of the lock when a process dies, so whoever holds it knows that any such folders are left-overs.
"""

import glob
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from qworkbench.core.errors import CheckpointError, QWorkbenchError, first_line, some, warn
from qworkbench.core.files import expanded, is_disk_full
from qworkbench.formats.common.contents import hand_over, list_files, record_in
from qworkbench.formats.common.provenance import PROVENANCE_FILE

_ANOTHER = "Choose another folder."
_NAME_LENGTH = 40


def check_destination(folder: Path, source: Path | None, overwrite: bool, record: str = PROVENANCE_FILE) -> Path:
    """Refuse whatever would lose the user's files, or would fail after the work. Returns the folder's real path.

    `record` is the file in which this kind of folder lists what we wrote.
    """
    with _explaining(folder):
        real = check_place(folder, source)
        if real.parent.is_dir():
            with claimed(real):
                if real.is_dir() and any(real.iterdir()) and record_in(real) != record:
                    kind = "checkpoint" if record == PROVENANCE_FILE else Path(record).stem
                    raise CheckpointError(f"{folder} is not a {kind} saved here, so it is never replaced.", _ANOTHER)
                _check_free(real, overwrite, folder)
    return real


def check_place(folder: Path, source: Path | None) -> Path:
    """The part of `check_destination` that does not depend on what the folder holds."""
    with _explaining(folder):
        real = expanded(folder).resolve()
        if source is not None and source.is_relative_to(real):
            raise CheckpointError(f"{folder} holds the model that this one came from.", _ANOTHER)
        if Path.cwd().is_relative_to(real):
            raise CheckpointError(f"{folder} is the working directory, or holds it.", "Name a new folder inside it.")
        nearest = next(path for path in (real, *real.parents) if path.exists())
        if not nearest.is_dir():
            raise CheckpointError(f"{nearest} is a file.", _ANOTHER)
        tempfile.TemporaryDirectory(dir=real.parent if nearest == real else nearest, prefix=".").cleanup()
    return real


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Within this, no other thread or process can save to `folder`, and what a killed save left has been put right."""
    with _explaining(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(_beside(folder, "lock"), is_singleton=True)
        try:
            lock.acquire(timeout=0.5)  # another may only be checking the folder
        except Timeout:
            raise CheckpointError(
                f"Another save or command is writing {folder}.", "Wait for it to end, or choose another folder."
            ) from None
    is_outermost = lock.lock_counter == 1
    try:
        if is_outermost:
            with _explaining(folder):
                _recover(folder)
        yield
    finally:
        if is_outermost:
            with suppress(OSError):
                _beside(folder, "lock").unlink()
        lock.release()


@contextmanager
def staged(
    folder: Path,
    record: str = PROVENANCE_FILE,
    *,
    overwrite: bool = True,
    notify: Callable[[list[str]], None] = warn,
) -> Iterator[Path]:
    """Yield an empty folder beside `folder`, which takes its place if the block ends without an error."""
    new, old = _beside(folder, "new"), _beside(folder, "old")
    with claimed(folder):
        with _explaining(folder):
            _check_free(folder, overwrite, folder)  # another save may have ended since it was checked
            try:
                new.mkdir()
                yield new
                list_files(new, record)
                _give_usual_modes(new)
                if folder.exists():
                    folder.rename(old)
                new.rename(folder)
            finally:
                shutil.rmtree(new, ignore_errors=True)
                if old.exists() and not folder.exists():
                    old.rename(folder)
        if old.exists():
            notify(_retire(old, folder))


def _check_free(folder: Path, overwrite: bool, name: Path) -> None:
    if not overwrite and record_in(folder):
        raise CheckpointError(f"{name} exists.", "Choose another, or pass overwrite=True (--overwrite).")


def _beside(folder: Path, suffix: str) -> Path:
    tag = hashlib.sha256(os.fsencode(folder.name)).hexdigest()[:8]
    return folder.with_name(f".{folder.name[:_NAME_LENGTH]}.{tag}.{suffix}")


def _left_over(folder: Path, suffix: str) -> list[Path]:
    """The newest first. Only the tag tells apart folders whose long names start alike."""
    any_tag = f".{glob.escape(folder.name)}.{'[0-9a-f]' * 8}.{suffix}"
    pattern = any_tag if len(folder.name) < _NAME_LENGTH else glob.escape(_beside(folder, suffix).name)
    return sorted(folder.parent.glob(pattern), key=lambda path: -path.stat().st_mtime)


def _recover(folder: Path) -> None:
    for new in _left_over(folder, "new"):
        shutil.rmtree(new)
    for old in _left_over(folder, "old"):
        with suppress(OSError):
            folder.rmdir()  # if it is empty
        if not folder.exists():
            old.rename(folder)
            warn([f"A save to {folder} had been killed. What the folder held before it is back."])
        elif record_in(folder):
            warn(_retire(old, folder))
        else:
            raise CheckpointError(f"A save to {folder} was killed, and what it held is in {old}.", "Move that away.")


def _give_usual_modes(folder: Path) -> None:
    """safetensors makes its files private. The folder was made under the umask, so its mode shows what that allows."""
    mode = folder.stat().st_mode
    for path in folder.rglob("*"):
        if not path.is_symlink():
            with suppress(OSError):  # some file systems have no modes
                path.chmod(mode & (0o7777 if path.is_dir() else 0o666))


def _retire(old: Path, folder: Path) -> list[str]:
    """Move the user's files into the new save, and delete the rest of the old. Returns any notice."""
    try:
        renamed = hand_over(old, folder)
        shutil.rmtree(old.rename(_beside(folder, "new")))  # half deleted, it must never be taken for the user's
    except (OSError, KeyboardInterrupt) as error:
        raise CheckpointError(
            f"{folder} was saved, but tidying up after the old checkpoint stopped: {first_line(error)}.",
            f"Any files of your own that are missing from it are in {old}, and the next save brings them back.",
        ) from error
    return [f"Files that may hold your own work were in the way, and are now {some(renamed, 12)}."] if renamed else []


@contextmanager
def _explaining(folder: Path) -> Iterator[None]:
    try:
        yield
    except QWorkbenchError:
        raise
    except Exception as error:  # on a full disk, tokenizers raises nothing more exact
        if not (isinstance(error, OSError | SafetensorError) or is_disk_full(error)):
            raise
        remedy = "Free some space" if is_disk_full(error) else "Check its name and permissions"
        raise CheckpointError(
            f"{folder} cannot be written: {getattr(error, 'strerror', None) or first_line(error)}.",
            f"Nothing was changed. {remedy}, or choose another folder.",
        ) from error
