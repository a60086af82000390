"""Run one compiled worker on several threads at once.

Workers claim their tasks from a shared counter, so any number of them, starting at any time, finish the job.
"""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch


def run(worker: Any, job: int, threads: int) -> None:
    """`job` is the address that each worker is given."""
    if threads == 1:
        worker.ctypes(job)
    elif (in_parallel := _openmp()) is not None:
        in_parallel(worker.address, job, threads, 0)
    else:
        others = [_pool(threads - 1).submit(worker.ctypes, job) for _ in range(threads - 1)]
        try:
            worker.ctypes(job)
        finally:  # the job's memory has to outlast them, even if we are interrupted
            for other in others:
                other.result()


@cache
def _openmp() -> Any:
    """torch's own threads. They spin for a while after each of its ops, so any others would fight them for cores."""
    try:
        in_parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    in_parallel.argtypes, in_parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return in_parallel


@cache
def _pool(size: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(size, "qworkbench-kernel")
