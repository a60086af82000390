"""What a container allows this process. torch and psutil see the whole host, which on Binder is far larger."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass

import psutil

from qworkbench.models import devices


@dataclass(frozen=True)
class Limits:
    """`memory` is in bytes, and `cores` may be a fraction. None means that nothing but the host limits it."""

    memory: int | None
    cores: float | None


def container_limits() -> Limits:
    """The tightest of what cgroups v2 and v1 enforce, and what JupyterHub announces."""
    memory = _least(_read("memory.max"), _read("memory/memory.limit_in_bytes"), os.environ.get("MEM_LIMIT", ""))
    shares = (_read("cpu.max"), f"{_read('cpu/cpu.cfs_quota_us')} {_read('cpu/cpu.cfs_period_us')}")
    cores = _least(*shares, os.environ.get("CPU_LIMIT", ""))
    # v1 writes "no limit" as a huge number.
    return Limits(int(memory) if memory and memory < psutil.virtual_memory().total else None, cores)


def _read(name: str) -> str:
    try:
        return (devices.CGROUP / name).read_text()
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
