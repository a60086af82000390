"""Choose where a model runs and in what dtype, and know how much room there is."""

import ctypes
import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil
import torch

from qworkbench.core.display import size
from qworkbench.core.errors import ModelError, SettingError, choices, first_line
from qworkbench.hardware.containers import free_host_memory
from qworkbench.hardware.process_group import process_group

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class Placement:
    """`dtype` is what the model computes in, and `stored_dtype` what its checkpoints will hold."""

    device: torch.device
    dtype: torch.dtype
    stored_dtype: torch.dtype
    free_bytes: int
    notices: tuple[str, ...] = ()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def narrowed(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """In `dtype` if that loses nothing, and otherwise as it is."""
    narrow = tensor.to(dtype)
    return narrow if narrow is tensor or torch.equal(narrow.to(tensor.dtype), tensor) else tensor


def pick_device(wanted: str | int | torch.device | None = None) -> torch.device:
    if wanted is None or wanted == "auto":
        present = (kind for kind in ("cuda", "xpu", "mps") if getattr(torch, kind).is_available())
        wanted = next(present, "cpu")
    try:
        probe = torch.zeros(1, device=wanted)
        probe.cpu()
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        raise SettingError(
            f"The device {str(wanted)!r} cannot be used: {first_line(error).split('. ')[0]}.",
            "Leave the device out to get the best one here, or give 'cpu'.",
        ) from error
    return probe.device


def all_devices() -> list[torch.device]:
    """Every device of the best kind here."""
    best = pick_device()
    count = getattr(torch, best.type).device_count() if best.type in ("cuda", "xpu") else 0
    return [torch.device(best.type, index) for index in range(count)] or [best]


def place(
    source: torch.dtype,
    parameters: int,
    device: str | torch.device | None,
    dtype: str | torch.dtype | None,
    max_memory: int | None = None,
) -> Placement:
    """Where, and in what dtype, to run `parameters` weights that are stored as `source`."""
    where = pick_device(device)
    free = room(where, max_memory)
    source = source if source in DTYPES.values() else torch.float32
    notices = []
    if dtype is not None and dtype != "auto":
        name = dtype_name(dtype) if isinstance(dtype, torch.dtype) else dtype
        if name not in DTYPES:
            raise SettingError(f"The dtype {name!r} is not supported.", choices(name, DTYPES))
        chosen = DTYPES[name]
    elif _is_fast(source, where):
        chosen = source
    elif 4 * parameters <= 0.8 * free:
        chosen = torch.float32
    else:
        chosen = source
        notices.append(
            f"In float32 the model would take {size(4 * parameters)} of the {size(free)} free, so it runs "
            f"in {dtype_name(source)}, which can be much slower on {where}."
        )
    # Widening loses nothing, so a checkpoint goes back to the source's dtype. Any other cast is final.
    return Placement(where, chosen, source if chosen == torch.float32 else chosen, free, tuple(notices))


def _is_fast(dtype: torch.dtype, device: torch.device) -> bool:
    """Where a model's own dtype is not fast we widen it to float32, since narrowing can overflow.

    Many CPUs multiply half precision seven times slower than float32, and its noise shows in the KL.
    """
    if device.type == "cuda" and dtype == torch.bfloat16:
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return dtype == torch.float32 or device.type != "cpu"


def room(device: torch.device, max_memory: int | None) -> int:
    """What is free, or less if this process would then hold more than `max_memory` there."""
    neighbours = (
        int(os.environ.get("LOCAL_WORLD_SIZE", "1")) if device.type == "cpu" and process_group().size > 1 else 1
    )
    free = free_memory(device) // neighbours  # the processes on one host share its memory
    return free if max_memory is None else max(0, min(free, max_memory - memory_in_use(device)))


def memory_in_use(device: torch.device) -> int:
    """By this process."""
    if device.type in ("cuda", "xpu"):
        return getattr(torch, device.type).memory_allocated(device)
    return torch.mps.current_allocated_memory() if device.type == "mps" else psutil.Process().memory_info().rss


def free_memory(device: torch.device) -> int:
    if device.type in ("cuda", "xpu"):
        backend = getattr(torch, device.type)
        cached = backend.memory_reserved(device) - backend.memory_allocated(device)
        return int(backend.mem_get_info(device)[0] + cached)
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return free_host_memory()


def at_once(on_a_cpu: int, device: torch.device, growth: int = 1) -> int:
    """How many float32s to work on at a time. A CPU wants them in its cache, and an accelerator few launches.

    It goes by the device's size unless little of that is free, so that a job run twice sums in the same order.
    growth: how many float32s the work makes of each.
    """
    if device.type == "cpu":
        return on_a_cpu
    return max(on_a_cpu, min(largest_at_once(device), 2 ** (free_memory(device) // 32).bit_length() // 2) // growth)


def largest_at_once(device: torch.device) -> int:
    """A 32nd of the device's memory, up to 1 GiB."""
    return min(2**28, total_memory(device) // 128)


def total_memory(device: torch.device) -> int:
    if device.type in ("cuda", "xpu"):
        return getattr(torch, device.type).get_device_properties(device).total_memory
    return torch.mps.recommended_max_memory() if device.type == "mps" else psutil.virtual_memory().total


def release_memory() -> None:
    """Hand back to the system what nothing uses any more. Left alone, glibc and torch keep it for reuse."""
    gc.collect()
    for backend in (torch.cuda, torch.xpu):
        if backend.is_initialized():
            backend.empty_cache()
    if torch.mps.is_available():
        torch.mps.empty_cache()
    with suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def is_out_of_memory(error: BaseException) -> bool:
    """Only torch's own allocators for CUDA and XPU have an error type for this. The others say it in words."""
    words = ("can't allocate mem", "out of memory", "_STATUS_ALLOC_FAILED")
    in_words = isinstance(error, RuntimeError) and any(each in str(error) for each in words)
    return in_words or isinstance(error, MemoryError | torch.OutOfMemoryError)


@contextmanager
def explaining_memory_errors(remedy: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise ModelError(f"The device ran out of memory: {first_line(error)}.", remedy) from error
