"""How much memory one model takes, in a process that may hold several."""

import ctypes
import gc
import threading
from collections.abc import Callable
from contextlib import suppress
from itertools import chain

import psutil
import torch
from torch import nn

SECONDS_BETWEEN_SAMPLES = 0.002


def tensor_bytes(model: nn.Module) -> int:
    """Tied tensors count once."""
    return sum(tensor.nbytes for tensor in chain(model.parameters(), model.buffers()))


def most_added_by(run: Callable[[], object], device: torch.device) -> int:
    """How far memory in use rose while `run` ran. A thread samples it, so do not time the same run."""
    gc.collect()
    # glibc keeps freed memory for reuse, which would hide as much of the rise.
    with suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
    readings, finished = [_in_use(device)], threading.Event()

    def watch() -> None:
        while not finished.wait(SECONDS_BETWEEN_SAMPLES):
            readings.append(_in_use(device))

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        run()
    finally:
        finished.set()
        watcher.join()
    return max(*readings, _in_use(device)) - readings[0]


def _in_use(device: torch.device) -> int:
    if device.type in ("cuda", "xpu"):
        return getattr(torch, device.type).memory_allocated(device)
    return torch.mps.current_allocated_memory() if device.type == "mps" else psutil.Process().memory_info().rss
