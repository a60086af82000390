"""Save a study after each change, within a limit on the disk that all of a user's studies take together."""

import shutil
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import BaseFileLock

from qworkbench.core.display import size
from qworkbench.core.errors import CheckpointError, QWorkbenchError, first_line, warn
from qworkbench.core.progress import silent
from qworkbench.measures.common.measure import MEASURES
from qworkbench.study import recent
from qworkbench.study.parts import StudyWriter

if TYPE_CHECKING:
    from qworkbench.study.job import UnfinishedJob
    from qworkbench.study.state import StudyState

SECONDS_AFTER_A_SLIDER = 1.0
SPARE_DISK = 200 * 10**6  # left for whatever else needs the disk


class Autosave:
    """Made by `Study.autosave`. It deletes nothing to make room, and never stops the study's work.

    folder: where the study is. None until there is something to save.
    problem: why some of the study is not on disk, or None. Each later change tries again, and so does `write`.
    at_limit: whether that is the limit. Set `unlimited` to let this one study pass it.
    """

    def __init__(self, study: "StudyState", held: tuple[Path, BaseFileLock, dict[str, Any]] | None = None) -> None:
        self.folder: Path | None = None
        self.problem: QWorkbenchError | None = None
        self.at_limit = False
        self.unlimited = False
        self.reopened = held is not None  # a workbench that gets it then resumes its jobs unasked
        self.listeners: list[Callable[[], None]] = []  # they hear when `problem` changes
        self._study = weakref.ref(study)  # so that a study that is dropped frees its memory at once
        self._lock = threading.RLock()
        self._timer: threading.Timer | None = None
        self._writer: StudyWriter | None = None
        self._release: Callable[[], object] = lambda: None
        self._lacking = 0
        self._without_blocks: set[str] = set()  # the jobs that there was no room for
        recent.limit()  # a wrong setting is named now
        if held:
            self._hold(study, *held)

    @property
    def is_whole(self) -> bool:
        """Whether the folder holds all of the study."""
        return self.folder is not None and self.problem is None

    def hear(self, change: str) -> None:
        """A slider makes many results a second, so those are written together, a moment later."""
        if change != "selection" and not (change in MEASURES and MEASURES[change].live):
            self.write()
        elif self._timer is None and (self.folder or change != "selection"):
            self._timer = threading.Timer(SECONDS_AFTER_A_SLIDER, self.write)
            self._timer.daemon = True
            self._timer.start()

    def write(self) -> None:
        """Bring the folder up to date."""
        with self._lock:
            self._timer = None
            if (study := self._study()) is None or study._autosave is not self or not recent.knows_user():
                return
            before, jobs = str(self.problem), study._unfinished
            self._lacking, self.at_limit = 0, False
            try:
                self._write(study, jobs)
                self.problem = self._no_room() if self._lacking else None
            except Exception as error:  # whatever it is, the work is still in memory, and must go on
                reason = getattr(error, "cause", None) or getattr(error, "strerror", None) or first_line(error)
                self.problem = CheckpointError(
                    f"This study could not be saved as it goes: {reason.rstrip('.')}.",
                    f"Save or download it yourself, or set {recent.FOLDER} to another folder.",
                )
            if not self.problem and (exposed := [job.name for job in jobs if job.id in self._without_blocks]):
                self.problem = CheckpointError(
                    f"There was no room to keep the blocks of {exposed[0]}, so after a reload it would begin again.",
                    "Delete a study, so that the variant can be kept.",
                )
        if str(self.problem) != before:
            for listener in list(self.listeners):
                listener()
            if self.problem and not self.listeners:
                warn([str(self.problem)])

    def work_dir(self, job: "UnfinishedJob", needed: int) -> Path | None:
        """Where a job keeps its blocks, if there is room for `needed` bytes of them."""
        if self.folder is None:
            self.write()
        with self._lock:
            if self.folder is None:
                return None
            folder = self.folder / "work" / job.id
            if self._fits(needed - recent.bytes_in(folder)):
                return folder
            self._without_blocks.add(job.id)
            return None

    def close(self) -> None:
        """Save no more, and let another kernel open the folder."""
        with self._lock:
            if (study := self._study()) is not None and study._autosave is self:
                study._autosave, study._changed = None, True
            if self.folder:
                recent.OPEN.pop(self.folder, None)
            self._release()
            self.folder = self._writer = None
            self.problem = CheckpointError("This study is no longer saved as it goes.", "Try again to save it anew.")
        for listener in list(self.listeners):
            listener()

    def _write(self, study: "StudyState", jobs: tuple["UnfinishedJob", ...]) -> None:
        if self.folder is None or not self.folder.is_dir():  # it may have been deleted by hand
            self._release()
            self.folder = self._writer = None
            if not self._fits(0 if study.original.location else study.original.stored_bytes):
                return
            folder = recent.new_folder()
            self._hold(study, folder, recent.claim(folder), None)
        assert self._writer and self.folder
        self._writer.write(study, silent, jobs)
        if ended := [each for each in self.folder.glob("work/*") if each.name not in {job.id for job in jobs}]:
            for folder in ended:
                shutil.rmtree(folder, ignore_errors=True)
            if self._lacking:  # a variant may fit where its blocks were
                self._lacking, self.at_limit = 0, False
                self._writer.write(study, silent, jobs)

    def _hold(self, study: "StudyState", folder: Path, lock: BaseFileLock, manifest: dict[str, Any] | None) -> None:
        self.folder, recent.OPEN[folder] = folder, study
        self._writer = StudyWriter(folder, self._fits, manifest, study.results if manifest else ())
        self._release = weakref.finalize(study, lock.release)

    def _fits(self, needed: int) -> bool:
        account = recent.account_folder()
        over = 0 if self.unlimited else recent.bytes_in(account) + needed - recent.limit()
        disk = next(folder for folder in (account, *account.parents) if folder.exists())
        if over <= 0 and needed + SPARE_DISK <= shutil.disk_usage(disk).free:
            return True
        self._lacking, self.at_limit = self._lacking + max(needed, 1), self.at_limit or over > 0
        return False

    def _no_room(self) -> CheckpointError:
        if not self.at_limit:
            return CheckpointError("The disk is full, so your newest work is not saved.", "Delete a study, or files.")
        taken = f"{size(recent.bytes_in(recent.account_folder()))} of their {size(recent.limit())}"
        return CheckpointError(
            f"Your newest work is not saved: saved studies take {taken}, and it needs {size(self._lacking)}.",
            f"Delete a study, or raise {recent.LIMIT}.",
        )
