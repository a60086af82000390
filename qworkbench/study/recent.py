"""The folder in which a user's studies are saved as they go: whose it is, what is in it, and how much it may take."""

import getpass
import hashlib
import os
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import uuid4
from weakref import WeakValueDictionary

from filelock import BaseFileLock, FileLock, Timeout

from qworkbench.core.display import size
from qworkbench.core.errors import CheckpointError, QWorkbenchError, byte_count
from qworkbench.core.files import expanded, read_json
from qworkbench.formats.common.contents import STUDY_FILE

if TYPE_CHECKING:
    from qworkbench.study import Study

FOLDER, LIMIT = "QWORKBENCH_STUDIES", "QWORKBENCH_STUDIES_LIMIT"
DEFAULT_LIMIT = "20GB"
SECONDS_TO_LET_GO = 15  # after a reload, the page's last kernel is still on its way out
OPEN: WeakValueDictionary[Path, Any] = WeakValueDictionary()  # the studies that this process saves, by folder

_visitor: str | None = None


def serves_visitors() -> bool:
    """Voilà gives each page a kernel of its own, all under one account."""
    return "VOILA_PREHEAT" in os.environ  # which it sets whether or not kernels are started ahead


def set_visitor(secret: str) -> None:
    """Say which browser this kernel serves. It is said once, and only a hash of the secret reaches the disk."""
    global _visitor
    _visitor = _visitor or f"visitor-{_hashed(secret)}"


def knows_user() -> bool:
    return not serves_visitors() or _visitor is not None


def account_folder() -> Path:
    """Some hubs run all their users under one account, and one folder may be set for many accounts."""
    from platformdirs import user_data_path

    root = expanded(os.environ.get(FOLDER) or user_data_path("qworkbench", appauthor=False) / "studies").absolute()
    account = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
    hub_user = os.environ.get("JUPYTERHUB_USER")
    folder = root / (f"user-{account}" + (f"-{_hashed(hub_user)}" if hub_user else ""))
    if hasattr(os, "getuid") and folder.exists() and folder.lstat().st_uid != account:
        raise CheckpointError(f"{folder} belongs to another user.", f"Set {FOLDER} to a folder of your own.")
    return folder


def new_folder() -> Path:
    account = account_folder()
    account.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = (
        account / (str(_visitor) if serves_visitors() else "account") / f"{time.strftime('%Y-%m-%d')}-{uuid4().hex}"
    )
    folder.mkdir(mode=0o700, parents=True)
    return folder


def limit() -> int:
    return byte_count(LIMIT, os.environ.get(LIMIT) or DEFAULT_LIMIT)


def bytes_in(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):  # another kernel is at work there
                total += Path(parent, name).lstat().st_size
    return total


def claim(folder: Path, seconds: float = 0) -> BaseFileLock:
    """A study has one writer. The system lets go of the lock when that dies."""
    lock = FileLock(folder / "lock", thread_local=False)
    try:
        lock.acquire(timeout=seconds)
    except Timeout:
        raise CheckpointError(
            "This study is open in another tab or kernel.", "Go on there, or close that tab and shut its kernel down."
        ) from None
    return lock


@dataclass(frozen=True, repr=False)
class RecentStudy(os.PathLike[str]):
    """A folder that a study was saved into as it went. It can be given wherever a path can.

    model: the original's name. It is empty if the folder is damaged, or its first write never ended.
    unfinished: the names of the jobs that it had begun.
    time: of its last change, in seconds since 1970.
    in_app: whether a visitor of this account's app made it.
    """

    folder: Path
    model: str
    variants: tuple[str, ...]
    unfinished: tuple[str, ...]
    time: float
    bytes: int
    in_app: bool

    def open(self, **options: Any) -> "Study":
        """The study, which goes on saving itself here. `options` are those of `Study.open`, which gives a copy."""
        from qworkbench.study import Study
        from qworkbench.study.autosave import Autosave

        if (study := OPEN.get(self.folder)) is not None:
            study._autosave.reopened = True
            return study
        self._check_there()
        lock = claim(self.folder, SECONDS_TO_LET_GO)
        try:
            manifest = read_json(self.folder / STUDY_FILE) if self.model else {}
            # Blocks that were made on a CPU are not resumed on a GPU.
            device = "cpu" if manifest.get("device") == "cpu" else None
            study = Study.open(self.folder, **{"device": device, **options})
        except BaseException:
            lock.release()
            raise
        if options.get("model") is not None and study.original.location and manifest["original"]["location"]:
            manifest["original"]["location"] = study.original.location
        study._autosave = Autosave(study, (self.folder, lock, manifest))
        return study

    def delete(self) -> None:
        """Delete it for good. If this process has it open, it stays in memory and is saved no more."""
        if (study := OPEN.get(self.folder)) is not None:
            if running := study._running_jobs():
                raise CheckpointError(
                    f"{running[0].name} is being made in this study.", "Finish or cancel that run first."
                )
            study._autosave.close()
        if self.folder.is_dir():
            lock = claim(self.folder)
            (self.folder / STUDY_FILE).unlink(missing_ok=True)
            lock.release()
            shutil.rmtree(self.folder)

    def _check_there(self) -> None:
        if not self.folder.is_dir():
            raise CheckpointError("This study has been deleted.", "Choose another.")

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        held = ", ".join([*self.variants, *(f"{name} (unfinished)" for name in self.unfinished)]) or "no variants"
        when = f"{datetime.fromtimestamp(self.time):%Y-%m-%d %H:%M}"
        return f"<{self.model or 'A damaged study'}, {when}, {size(self.bytes)}: {held}>"


def recent_studies() -> list[RecentStudy]:
    """A visitor of the app gets their own. The account's owner, who can read all its files, gets the app's too."""
    if not knows_user():
        return []
    folders = account_folder().glob(f"{_visitor if serves_visitors() else '*'}/*/")
    found = []
    for folder in folders:
        with suppress(FileNotFoundError, NotADirectoryError):  # it was deleted meanwhile
            found.append(_described(folder))
    return sorted(found, key=lambda study: -study.time)


def _described(folder: Path) -> RecentStudy:
    try:
        manifest, changed = read_json(folder / STUDY_FILE), (folder / STUDY_FILE).stat().st_mtime
        model = str(manifest["original"]["name"])
        variants, jobs = (tuple(str(each["name"]) for each in manifest[key]) for key in ("variants", "jobs"))
    except (QWorkbenchError, KeyError, TypeError):  # it still takes room, so it must be seen
        model, variants, jobs, changed = "", (), (), folder.stat().st_mtime
    return RecentStudy(
        folder, model, variants, jobs, changed, bytes_in(folder), folder.parent.name.startswith("visitor-")
    )


def _hashed(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]
