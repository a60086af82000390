"""How much memory one model takes, in a process that may hold several."""

import threading
from collections.abc import Callable
from itertools import chain

import torch
from torch import nn

from qworkbench.hardware.devices import memory_in_use, release_memory
from qworkbench.kernels.gpu.torch_op import copied_bytes

SECONDS_BETWEEN_SAMPLES = 0.002


def tensor_bytes(model: nn.Module) -> int:
    """Tied tensors count once, and so does any copy that torch's op keeps of one."""
    return sum(tensor.nbytes + copied_bytes(tensor) for tensor in chain(model.parameters(), model.buffers()))


def most_added_by(run: Callable[[], object], device: torch.device) -> int:
    """How far memory in use rose while `run` ran. A thread samples it, so do not time the same run."""
    release_memory()  # or what is kept for reuse would hide as much of the rise
    readings, finished = [memory_in_use(device)], threading.Event()

    def watch() -> None:
        while not finished.wait(SECONDS_BETWEEN_SAMPLES):
            readings.append(memory_in_use(device))

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        run()
    finally:
        finished.set()
        watcher.join()
    return max(*readings, memory_in_use(device)) - readings[0]
