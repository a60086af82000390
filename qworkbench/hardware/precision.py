"""Keep arithmetic the same on every device, and whatever the user has told torch."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch
from torch import Tensor

WITH_FLOAT8 = ("cpu", "cuda", "xpu", "meta")


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`. A device that has no 8-bit floats, such as Apple's, gets the same values in float32."""
    if dtype.is_floating_point and dtype.itemsize == 1 and tensor.device.type not in WITH_FLOAT8:
        return tensor.cpu().to(dtype).float().to(tensor.device)
    return tensor.to(dtype)


@contextmanager
def full_float32() -> Iterator[None]:
    """Have float32 products keep all their bits, though TF32 or autocast is on.

    A few massive activations make up most of a Hessian, and the solvers need what is left beside them.
    """
    backends = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]
    before = [backend.fp32_precision for backend in backends]
    with ExitStack() as restoring:
        if {*before} - {"none", "ieee"}:
            for backend, old in zip(backends, before, strict=True):
                restoring.callback(setattr, backend, "fp32_precision", old)
            with suppress(RuntimeError):  # torch has two ways to set it, and cannot read the older after the newer
                restoring.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            yield
