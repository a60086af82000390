"""Compile a function with numba, for `threads.run`. It finds its arrays by address, and counts off its tasks."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from qworkbench.core.errors import warn

# Sums may be reordered, which lets them use vectors. NaN and infinity keep their meaning.
OPTIONS: dict[str, Any] = {"fastmath": {"reassoc", "contract", "nsz", "arcp"}, "error_model": "numpy"}
helper = numba.njit(**OPTIONS, no_cpython_wrapper=True, no_cfunc_wrapper=True)


def compile_worker(function: Callable[[int], None]) -> Any:
    """A function that C can call with the address of a job. It is compiled once, and then kept on disk."""
    # numba would notice a change only in the function's own file. It names its cache after the function.
    beside = Path(function.__code__.co_filename).parent.glob("*.py")
    sources = b"".join(path.read_bytes() for path in (Path(__file__), *sorted(beside)))
    function.__qualname__ = f"{function.__name__}_{hashlib.sha256(sources).hexdigest()[:12]}"
    signature = types.void(types.int64)
    try:
        return numba.cfunc(signature, cache=True, **OPTIONS)(function)
    except (OSError, RuntimeError):
        worker = numba.cfunc(signature, **OPTIONS)(function)
        warn(["Compiled kernels cannot be kept, so each run compiles them. Set NUMBA_CACHE_DIR to a writable folder."])
        return worker


@intrinsic
def _pointer(typing: Any, address: Any) -> Any:
    return types.voidptr(types.int64), lambda _, builder, __, args: builder.inttoptr(args[0], cgutils.voidptr_t)


@helper
def array_at(address: int, shape: Any, dtype: Any) -> Any:
    return numba.carray(_pointer(address), shape, dtype)


@intrinsic
def count_up(typing: Any, address: Any) -> Any:
    """Add 1 to a shared counter, and return what it was. Whoever sees the new count sees our earlier writes too."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        i64 = ir.IntType(64)
        return builder.atomic_rmw("add", builder.inttoptr(args[0], i64.as_pointer()), i64(1), "acq_rel")

    return types.int64(types.int64), code
