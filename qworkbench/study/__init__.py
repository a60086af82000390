"""A study: one original model and its quantized variants. It holds state, announces changes and delegates.

`core` has the state. The methods are in `making`, `measuring`, `diagnosing` and `keeping`, by what they are for.
"""

from qworkbench.study.diagnosing import Diagnosing
from qworkbench.study.storage import StorageMethods


class Study(Diagnosing, StorageMethods):
    """One original model, given by hub id, folder or object, and any number of variants of it.

    The original is never changed. Methods that take `*variants` accept variants or their names, and use
    all of them when none is given. Methods that take `progress` draw a bar unless given a callback.
    """
