"""The ways to multiply by a packed weight on a CUDA device, and how to time them."""

from collections.abc import Callable

import torch
from torch import Tensor

from qworkbench.hardware.trust import has_triton
from qworkbench.kernels.gpu.graphs import captured
from qworkbench.kernels.gpu.torch_op import copy_of, fits_torch_op, has_room
from qworkbench.kernels.tiles import Layout, Product, Tiles, plus

# Products are chosen for x of up to these many rows. The last stands for any more.
ROW_COUNTS = (1, 16, 255, 1024)
TIMED_CALLS = 20


def candidates(layout: Layout, device: torch.device, dtype: torch.dtype, rows: int) -> list[Product]:
    """The first is the one to use, unless another proves much faster."""
    found: list[Product] = []
    if layout.is_regular and has_triton():
        from qworkbench.kernels.gpu.triton_products import expanded_product, triton_product

        # Without tensor cores, which Triton gives neither a T4 nor float32, cuBLAS may win even on a few rows.
        tensor_cores = torch.cuda.get_device_capability(device) >= (8, 0) and dtype != torch.float32
        found = [triton_product] if rows <= (255 if tensor_cores else 16) else []
        found += [expanded_product] if rows > (16 if tensor_cores else 1) else []
    if rows <= 16 and fits_torch_op(layout, device, dtype) and has_room(device):
        found.append(torch_int4_product)
    return found


def torch_int4_product(tiles: Tiles, x: Tensor, bias: Tensor | None) -> Tensor:
    if (copy := copy_of(tiles)) is not None:
        return plus(torch._weight_int4pack_mm(x.contiguous(), *copy), bias)
    if not has_triton():
        return tiles.plain_product(x, bias)
    from qworkbench.kernels.gpu.triton_products import triton_product

    return triton_product(tiles, x, bias)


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
