"""Every fast kernel has a plain reference. On the user's own hardware, it is trusted only once the two have agreed."""

from collections.abc import Callable
from functools import cache
from importlib.util import find_spec

from qworkbench.core.errors import Cancelled, first_line, warn
from qworkbench.hardware.devices import is_out_of_memory

FALLBACK = "so a slower way is used"


def trusted(name: str, agrees: Callable[[], bool]) -> bool:
    """`agrees` runs the kernel and its reference. If they differ, or the kernel fails, the user is told."""
    try:
        if agrees():
            return True
        problem = "disagrees with its reference kernel"
    except Cancelled:
        raise
    except Exception as error:  # compilers and drivers raise errors of every kind
        if is_out_of_memory(error):  # the caller's to explain, and no fault of the kernel
            raise
        problem = f"failed ({first_line(error)})"
    warn([f"{name} {problem}, {FALLBACK}."])
    return False


@cache
def has_triton() -> bool:
    """Ask only on a CUDA device. torch brings Triton with it on Linux, but not on Windows."""
    if find_spec("triton") is None:
        warn(["Triton is not installed, so packed layers and the solver are slower on this GPU. Install triton."])
        return False
    return True
