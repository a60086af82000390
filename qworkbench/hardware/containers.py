"""What a container allows this process. torch and psutil see the whole host, which on Binder is far larger."""

import math
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")
SMALL_MEMORY = 3e9

# A cgroup's limit and its statistics, with the key for memory that cannot be reclaimed: v2, then v1.
_MEMORY_FILES = [
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
]


@dataclass(frozen=True)
class Limits:
    """`memory` is in bytes, and `cores` may be a fraction. None means that nothing but the host limits it."""

    memory: int | None
    cores: float | None


def container_limits() -> Limits:
    """The tightest of what cgroups v2 and v1 enforce, and what JupyterHub announces."""
    memory = _least(*(_read(limit) for limit, _, _ in _MEMORY_FILES), os.environ.get("MEM_LIMIT", ""))
    shares = (_read("cpu.max"), f"{_read('cpu/cpu.cfs_quota_us')} {_read('cpu/cpu.cfs_period_us')}")
    cores = _least(*shares, os.environ.get("CPU_LIMIT", ""))
    # v1 writes "no limit" as a huge number.
    return Limits(int(memory) if memory and memory < psutil.virtual_memory().total else None, cores)


def is_short_of_memory() -> bool:
    """Whether this is a container as small as Binder's."""
    return (container_limits().memory or math.inf) <= SMALL_MEMORY


def free_host_memory() -> int:
    """What the host has free, or less under a limit. Pages of files do not count, since they can be dropped."""
    free: list[float] = [psutil.virtual_memory().available]
    for limit_file, statistics_file, key in _MEMORY_FILES:
        held = re.search(rf"^{key} (\d+)$", _read(statistics_file), re.MULTILINE)
        if held and (limit := _least(_read(limit_file))):
            free.append(limit - int(held[1]))
    if announced := _least(os.environ.get("MEM_LIMIT", "")):  # it comes with no statistics, so ours stand in
        own = psutil.Process().memory_info()
        free.append(announced - own.rss + getattr(own, "shared", 0))
    return max(int(min(free)), 0)


def _read(name: str) -> str:
    try:
        return (CGROUP / name).read_text()
    except OSError:
        return ""


def _least(*limits: str) -> float | None:
    """Each is a number, or a quota and its period. Anything else, such as "max" or -1, is no limit."""
    amounts = []
    for limit in limits:
        with suppress(ValueError, ZeroDivisionError):
            amount, *period = map(float, limit.split())
            amounts.append(amount / math.prod(period))
    return min((amount for amount in amounts if 0 < amount < math.inf), default=None)
