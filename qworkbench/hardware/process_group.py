"""Several processes that share one job, as `accelerate launch` starts them. Alone, a process is a group of one.

Each member takes some of the windows, and what they learn is summed. Every member then holds the same model.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from qworkbench.core.errors import QWorkbenchError, SettingError, first_line

Item = TypeVar("Item")
Tensor = Any  # torch is imported only when there are several, so that `--help` stays instant


@dataclass(frozen=True)
class ProcessGroup:
    """`device` is where this member computes, if it is not alone."""

    rank: int = 0
    size: int = 1
    device: str | None = None

    @property
    def leads(self) -> bool:
        """The first member does the writing and the talking."""
        return self.rank == 0

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.rank :: self.size]

    def sum(self, tensor: Tensor) -> Tensor:
        return self._together(tensor, lambda dist, held: dist.all_reduce(held))

    def max(self, tensor: Tensor) -> Tensor:
        return self._together(tensor, lambda dist, held: dist.all_reduce(held, dist.ReduceOp.MAX))

    def from_member(self, tensor: Tensor, rank: int = 0) -> Tensor:
        """That member's tensor. The others give one of the same shape."""
        return self._together(tensor, lambda dist, held: dist.broadcast(held, rank))

    def joined(self, tensor: Tensor) -> Tensor:
        """Every member's rows, one member after another."""
        counts = tensor.new_zeros(self.size).long()
        counts[self.rank] = len(tensor)
        counts = self.sum(counts)
        whole, start = tensor.new_zeros(int(counts.sum()), *tensor.shape[1:]), int(counts[: self.rank].sum())
        whole[start : start + len(tensor)] = tensor
        return self.sum(whole)

    def _together(self, tensor: Tensor, exchange: Callable[[Any, Tensor], object]) -> Tensor:
        if self.size == 1:
            return tensor
        import torch.distributed

        held = tensor.detach().to(self.device, copy=True).contiguous()
        try:
            exchange(torch.distributed, held)
        except RuntimeError as error:
            raise QWorkbenchError(
                f"Another process of this job has stopped ({first_line(error)[-120:]}).",
                "Run the same command again: it goes on from the last finished block.",
            ) from error
        return held.to(tensor.device)


_current = ContextVar("process_group", default=ProcessGroup())  # noqa: B039 (it is frozen)


def process_group() -> ProcessGroup:
    return _current.get()


def is_launched() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1


@contextmanager
def joining(device: str | None) -> Iterator[ProcessGroup]:
    """Within this, `process_group()` is the processes that were launched together, each on its own GPU if any."""
    if not is_launched():
        yield ProcessGroup(device=device)
        return
    if device and ":" in device:
        raise SettingError(f"Several processes cannot all use {device}.", "Leave the device out, or give 'cpu'.")
    import torch.distributed
    from accelerate import PartialState

    on_cpu = device == "cpu" or not (torch.cuda.is_available() or torch.xpu.is_available())
    state = PartialState(cpu=on_cpu)
    if state.num_processes == 1:
        raise SettingError("WORLD_SIZE is set, and no other process was found.", "Unset it, or use accelerate launch.")
    token = _current.set(ProcessGroup(state.process_index, state.num_processes, "cpu" if on_cpu else str(state.device)))
    try:
        yield process_group()
    finally:
        _current.reset(token)
        state.destroy_process_group()
