"""Keep each finished block on disk, so that a job that is killed goes on from there.

A job's files lie in a folder that is named after a hash of all that decides its result. So a changed model, recipe
or text finds nothing to reuse. Each file appears whole or not at all.
"""

import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from qworkbench.core import record
from qworkbench.core.errors import CheckpointError, first_line
from qworkbench.formats.common.provenance import library_versions
from qworkbench.hardware.process_group import process_group
from qworkbench.models.structure.basis import Basis
from qworkbench.pipeline.hidden_states import HiddenStates

RESUME_VERSION = 1
# On a GPU, hidden states can take longer to write than a block to quantize. If they take over a second, they are
# written only after this many times as much work.
WORK_PER_WRITE = 10
_JOB = re.compile(r"job-[0-9a-f]{24}")


class ResumeState:
    def __init__(self, root: Path, facts: Mapping[str, Any], common: Basis) -> None:
        """`facts` are whatever the result depends on. Every block refers to `common`, which is not stored with it."""
        self._common, self._common_tensors = common, _writer_after(common).tensors
        facts = {**facts, "version": RESUME_VERSION, "libraries": library_versions(), "processes": process_group().size}
        key = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).digest()[:12]
        own = torch.tensor([*key])
        if process_group().max((process_group().from_member(own) != own).any().int()):
            raise CheckpointError(
                "The processes do not all have the same model, recipe, text and library versions.", "Make them alike."
            )
        self.folder = root / f"job-{key.hex()}"
        self._next_write = 0.0
        self.others = [folder for folder in jobs_in(root) if folder != self.folder]
        with self._explaining("written", "Choose another work folder."):
            self.folder.mkdir(parents=True, exist_ok=True)

    def finished(self, blocks: int) -> int:
        """How many blocks are there, with the hidden states that leave the last of them, for every process."""
        kept = next((index for index in range(blocks) if not self._block(index).exists()), blocks)
        usable = [not done or (done <= kept and self._hidden_states(done).exists()) for done in range(blocks + 1)]
        return int((process_group().sum(torch.tensor(usable).int()) == process_group().size).nonzero().max())

    def write(self, index: int, content: Mapping[str, Any], hidden_states: HiddenStates) -> None:
        writer = _writer_after(self._common)
        description = {"record": json.dumps(writer.write(content))}
        tensors = {key: tensor for key, tensor in writer.tensors.items() if key not in self._common_tensors}

        def write_hidden_states(path: Path) -> None:
            with path.open("wb") as file:
                hidden_states.write(file)

        began, newest = time.monotonic(), self._hidden_states(index + 1)
        due = bool(process_group().max(torch.tensor(int(began >= self._next_write))))
        with self._explaining("written", "Free some space, and run it again: the finished blocks are kept."):
            self.folder.mkdir(parents=True, exist_ok=True)  # the same job elsewhere may have finished, and tidied up
            with FileLock(self.folder / f"lock-{process_group().rank}"):  # or it may be writing the same drafts
                if due:
                    _put(newest, write_hidden_states)
                    took = time.monotonic() - began
                    self._next_write = time.monotonic() + WORK_PER_WRITE * took * (took > 1)
                _put(self._block(index), lambda path: save_file(tensors, path, description))
            process_group().sum(torch.zeros(1))  # waits until no process needs the older hidden states
            for older in range(index + 1) if due else ():
                self._hidden_states(older).unlink(missing_ok=True)

    def read(self, index: int) -> Any:
        with self._reading(), safe_open(self._block(index), "pt") as file:
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118 (it is no dict)
            return record.read(json.loads(file.metadata()["record"]), tensors | self._common_tensors)

    def read_hidden_states(self, blocks: int, hidden_states: HiddenStates) -> None:
        with self._reading(), self._hidden_states(blocks).open("rb") as file:
            hidden_states.read(file)

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _block(self, index: int) -> Path:
        return self.folder / f"block-{index}.safetensors"

    def _hidden_states(self, blocks: int) -> Path:
        return self.folder / f"streams-{blocks}-of-process-{process_group().rank}"

    def _reading(self) -> Any:
        return self._explaining("read", "Delete that folder to begin again.")

    @contextmanager
    def _explaining(self, verb: str, remedy: str) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError, KeyError, ValueError) as error:
            reason = getattr(error, "strerror", None) or first_line(error)
            raise CheckpointError(f"The work in {self.folder} cannot be {verb}: {reason}.", remedy) from error


def jobs_in(root: Path) -> list[Path]:
    return [folder for folder in root.glob("job-*") if _JOB.fullmatch(folder.name)]


def discard(root: Path) -> None:
    """Delete every job's work in a folder, and the folder too if it holds nothing else."""
    for folder in jobs_in(root):
        shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        root.rmdir()


def _writer_after(common: Basis) -> record.Writer:
    writer = record.Writer()
    writer.write(common)
    return writer


def _put(path: Path, write: Callable[[Path], None]) -> None:
    draft = path.with_name(f"{path.name}.draft-{process_group().rank}")  # a later run writes over one that was left
    try:
        write(draft)
        with draft.open("rb+") as file:
            os.fsync(file)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
