"""Record work as a CUDA graph, to replay it in one call."""

import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from qworkbench.hardware.trust import trusted

MOST_KEPT = 24

_lock = threading.RLock()  # captures share a stream, and a kept graph has one set of arguments


@dataclass(frozen=True)
class _Kept:
    graph: torch.cuda.CUDAGraph
    arguments: Sequence[Tensor]
    results: Sequence[Tensor]


_kept: dict[Hashable, _Kept | None] = {}


def captured(work: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """A function that does again on the device what `work` does. `work` is run once first, to prepare kernels."""
    return _capture(work, device).replay


def replayed(function: Callable[..., Sequence[Tensor]], setting: Hashable, *arguments: Tensor) -> Sequence[Tensor]:
    """`function(setting, *arguments)`. On CUDA it is one launch, if it has had arguments of these shapes before.

    It may not look at a tensor's values, or change its arguments.
    """
    if not can_capture(device := arguments[0].device):
        return function(setting, *arguments)
    key = function, setting, device, *((each.shape, each.dtype) for each in arguments)
    with _lock:
        if key not in _kept:
            if len(_kept) >= MOST_KEPT:
                forget_graphs()
            _kept[key] = _record(function, setting, arguments)
        if (kept := _kept[key]) is None:
            return function(setting, *arguments)
        for place, argument in zip(kept.arguments, arguments, strict=True):
            place.copy_(argument)
        kept.graph.replay()
        return [result.clone() for result in kept.results]


def forget_graphs() -> None:
    """Free what `replayed` holds."""
    with _lock:
        _kept.clear()


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


@torch.inference_mode(False)
@torch.no_grad()
def _record(function: Callable[..., Sequence[Tensor]], setting: Hashable, given: Sequence[Tensor]) -> _Kept | None:
    arguments, device = [each.clone(memory_format=torch.contiguous_format) for each in given], given[0].device
    results: list[Tensor] = []
    made: list[_Kept] = []
    # They run one at a time, so they can share the memory for what they make on the way.
    pool = next((kept.graph.pool() for kept in _kept.values() if kept and kept.arguments[0].device == device), None)

    def work() -> None:
        results[:] = function(setting, *arguments)

    def works() -> bool:
        made.append(_Kept(_capture(work, device, pool), arguments, results))
        return True

    return made[0] if trusted(f"Recording a CUDA graph on {device}", works) else None


def _capture(work: Callable[[], None], device: torch.device, pool: Any = None) -> torch.cuda.CUDAGraph:
    with _lock, torch.cuda.device(device):
        work()
        # cuBLAS has a workspace for each stream, which torch frees with any graph of that stream. Dropping it before
        # and after makes a graph allocate one of its own.
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()  # a graph has memory of its own, and none can be freed for it once it has begun
        graph, pool = torch.cuda.CUDAGraph(), pool or torch.cuda.graph_pool_handle()
        with torch.cuda.stream(_side_stream(torch.cuda.current_device())):
            _begin(graph, pool)
            try:
                work()
            except BaseException:
                _abandon(graph, pool)
                raise
            else:
                graph.capture_end()
            finally:
                torch._C._cuda_clearCublasWorkspaces()
    return graph


@torch.inference_mode(False)  # the first capture makes tensors that every later one writes to
def _begin(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    graph.capture_begin(pool, capture_error_mode="thread_local")  # a notebook's other threads may use the device


def _abandon(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    """If the work did what a capture forbids, ending it fails too, and torch goes on as if it were still capturing."""
    try:
        graph.capture_end()
    except RuntimeError:
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
            torch._C._cuda_releasePool(torch.cuda.current_device(), pool)
        # Only a capture that ends well lets random numbers be drawn on this device again.
        _begin(sound := torch.cuda.CUDAGraph(), None)
        torch.zeros(1, dtype=torch.float32, device="cuda")
        sound.capture_end()


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    """A capture cannot be on the default stream. torch has only 32 others, and hands them out in a ring."""
    return torch.cuda.Stream(device)
