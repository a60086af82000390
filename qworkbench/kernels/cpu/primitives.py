"""What our numba code needs and numba lacks: raw addresses, calls to kernels, and counters that threads share."""

import hashlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from qworkbench.core.errors import warn

# Sums may be reordered, which lets them use vectors. NaN and infinity keep their meaning.
OPTIONS: dict[str, Any] = {"fastmath": {"reassoc", "contract", "nsz", "arcp"}, "error_model": "numpy"}
helper = numba.njit(**OPTIONS, no_cpython_wrapper=True, no_cfunc_wrapper=True)

_I64 = ir.IntType(64)


def compile_worker(function: Callable[[int], None]) -> Any:
    """A function that C can call with the address of a job. It is compiled once, and then kept on disk."""
    # numba would notice a change only in the function's own file. It names its cache after the function.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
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


@helper
def floats_at(address: int, count: int) -> Any:
    return array_at(address, count, np.float32)


@intrinsic
def call_kernel(typing: Any, kernel: Any, a: Any, b: Any, c: Any, d: Any, e: Any, f: Any, g: Any, h: Any) -> Any:
    """Call the function at an address with eight integers."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [_I64] * 8)
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])
        return context.get_dummy_value()

    return types.void(*[types.int64] * 9), code


@intrinsic
def count_up(typing: Any, address: Any) -> Any:
    """Add 1 to a shared counter, and return what it was. Whoever sees the new count sees our earlier writes too."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(args[0], _I64.as_pointer()), _I64(1), "acq_rel")

    return types.int64(types.int64), code


@intrinsic
def _count(typing: Any, address: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(args[0], _I64.as_pointer()), "acquire", 8)

    return types.int64(types.int64), code


@intrinsic
def _give_way(typing: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        name = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
        return builder.call(
            cgutils.get_or_insert_function(builder.module, ir.FunctionType(ir.IntType(32), []), name), []
        )

    return types.int32(), code


@helper
def wait_for(address: int, count: int) -> None:
    """Most waits are over in a microsecond, so we spin. After a long one, the awaited thread may need our core."""
    looks = 0
    while _count(address) < count:
        looks += 1
        if looks > 20_000:
            _give_way()


@helper
def share(count: int, step: int, part: int, parts: int) -> tuple[int, int]:
    """One of `parts` nearly equal ranges that cover `count`. Each starts at a multiple of `step`."""
    steps = (count + step - 1) // step
    return steps * part // parts * step, min(count, steps * (part + 1) // parts * step)


@intrinsic
def _power_of_two(typing: Any, exponent: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        i32 = ir.IntType(32)
        whole = builder.bitcast(builder.fadd(args[0], ir.FloatType()(2**23 + 127)), i32)
        return builder.bitcast(builder.shl(whole, i32(23)), ir.FloatType())

    return types.float32(types.float32), code


@helper
def exp(x: float) -> float:
    """eˣ to about 1 in a million. A loop that calls the library's own cannot use vectors."""
    f = numba.float32
    power = x * f(1.4426950408889634)
    power = f(-126) if power < f(-126) else f(126) if power > f(126) else power
    whole = np.rint(power)
    r = (power - whole) * f(0.6931471805599453)  # eˣ = 2^whole × eʳ, and r is small enough for a few terms
    series = f(1) + r * (f(1) + r * (f(1 / 2) + r * (f(1 / 6) + r * (f(1 / 24) + r * (f(1 / 120) + r * f(1 / 720))))))
    return _power_of_two(whole) * series
