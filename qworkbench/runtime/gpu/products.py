"""The ways to multiply by a packed weight on a CUDA device, and how to time them."""

from collections.abc import Callable

import torch

from qworkbench.models.devices import free_memory
from qworkbench.runtime.gpu.graph import captured
from qworkbench.runtime.gpu.torch_op import fits_torch_op, torch_int4_product
from qworkbench.runtime.tiles import Layout, Product
from qworkbench.twins import has_triton

# Products are chosen for x of up to these many rows. The last stands for any more.
ROW_COUNTS = (1, 16, 255, 1024)
TIMED_CALLS = 20


def candidates(layout: Layout, device: torch.device, dtype: torch.dtype, rows: int) -> list[Product]:
    """The first is the one to use, unless another proves much faster."""
    found: list[Product] = []
    if layout.is_regular and has_triton():
        from qworkbench.runtime.gpu.triton_products import expanded_product, triton_product

        found = [triton_product] if rows <= 16 else [triton_product, expanded_product]
    # torch's op needs its own copy of the codes, so it is tried only if all that is loaded would fit twice.
    if (
        rows <= 16
        and fits_torch_op(layout, device, dtype)
        and free_memory(device) > torch.cuda.memory_allocated(device)
    ):
        found.append(torch_int4_product)
    return found


def seconds(run: Callable[[], object], device: torch.device) -> float:
    """The device's own time for a call. In a graph, Python's time to launch it is left out, as it is in decoding."""

    def repeat() -> None:
        for _ in range(TIMED_CALLS):
            run()

    with torch.cuda.device(device):
        graph = captured(repeat, device)
        began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph()
        began.record()
        graph()
        ended.record()
        ended.synchronize()
    return began.elapsed_time(ended) / 1000 / TIMED_CALLS
