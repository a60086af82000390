"""y = x Wᵀ on the CPU: share a kernel's work between threads."""

import time
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qworkbench.grids.common.qparams import TENSORS
from qworkbench.hardware import jit, threads
from qworkbench.kernels.cpu.kernels import (
    MATRIX,
    Packed,
    block_bytes,
    can_read,
    expanding_kernel,
    float_kernel,
    packed_kernel,
    rounding_kernel,
)
from qworkbench.kernels.cpu.primitives import array_at, call_kernel, compile_worker, count_up, share
from qworkbench.kernels.tiles import RUN, TILE, Layout, Product, Tiles, plus

# A task is one panel of x's rows, times one part of the outputs. `claimed` counts tasks, and has to come first.
# `rounding` is the kernel that rounds a panel into blocks of `block_bytes`, or 0 if x is read as it is.
JOB = np.dtype(
    [(name, np.int64) for name in ("claimed", "kernel", "matrix", "x", "y", "rows", "panel", "parts")]
    + [(name, np.int64) for name in ("rounding", "blocks", "block_bytes")]
)
# Products are chosen for x of up to these many rows. The last stands for any more.
ROW_COUNTS = (1, 8, 127, 512)
ALONE_BELOW = 2**16  # so few multiplications are done before another thread has woken


def candidates(layout: Layout, device: torch.device, dtype: torch.dtype, rows: int) -> list[Product]:
    """The first is the one to use, unless another proves much faster."""
    processor = jit.this_processor()
    if not can_read(layout, processor):
        return []
    if rows > 8 and processor.instructions == "portable":
        return [expanded_product]  # torch's own product knows this processor better than we do
    # Matrix units are several times faster than vector ones. bfloat16's noise is far below that of 4 bits.
    large = rows == ROW_COUNTS[-1] and layout.inputs >= 256
    if large and "amx-bf16" in processor.features and (layout.scheme.bits <= 4 or dtype == torch.bfloat16):
        return [packed_product, bfloat16_product]
    return [packed_product]


def seconds(run: Callable[[], object], device: torch.device) -> float:
    def once() -> float:
        began = time.perf_counter()
        run()
        return time.perf_counter() - began

    return min(once() for _ in range(3))


def packed_product(tiles: Tiles, x: Tensor, bias: Tensor | None) -> Tensor:
    # Each row of a panel keeps two vectors in registers, and AVX-512 has the most of those.
    # A lattice takes so long to read that it pays to do so for more rows than fit.
    tall = "avx512bw" in jit.this_processor().features or tiles.layout.scheme.kind.dim > 1
    panel = 1 if len(x) == 1 else 12 if len(x) > 8 and tall else 4
    return plus(_multiply(tiles, x, panel), bias)


def expanded_product(tiles: Tiles, x: Tensor, bias: Tensor | None) -> Tensor:
    return plus(tiles.by_parts(lambda part: x @ expand(part).to(x.dtype)), bias)


def bfloat16_product(tiles: Tiles, x: Tensor, bias: Tensor | None) -> Tensor:
    return plus(expanded_product(tiles, x.bfloat16(), None).to(x.dtype), bias)


def expand(tiles: Tiles) -> Tensor:
    """Wᵀ, in float32."""
    layout, columns, matrix = tiles.layout, len(tiles.words) * TILE, describe(tiles)
    transposed = torch.empty(layout.inputs, columns, dtype=torch.float32, device="cpu")
    kernel = expanding_kernel(Packed.of(layout), jit.this_processor())
    kernel.ctypes(matrix.ctypes.data, 0, 0, 0, address(transposed), 4 * columns, 0, layout.outputs)
    return transposed[:, : layout.outputs]


def row_reader(tiles: Tiles) -> Callable[[int], np.ndarray]:
    """From an index to that row of W, until the next call. torch's ops would take a tenth of a token's time."""
    matrix, tile = describe(tiles), np.empty((tiles.layout.inputs, TILE), np.float32)
    kernel = expanding_kernel(Packed.of(tiles.layout), jit.this_processor())

    def read(index: int) -> np.ndarray:
        if not 0 <= index < tiles.layout.outputs:
            raise IndexError(f"There is no row {index} among {tiles.layout.outputs}.")
        first = index - index % TILE
        kernel.ctypes(matrix.ctypes.data, 0, 0, 0, tile.ctypes.data, 4 * TILE, first, first + TILE)
        return tile[:, index - first]

    return read


def can_read_floats(W: Tensor) -> bool:
    known = W.dtype in (torch.float32, torch.bfloat16) or (
        W.dtype == torch.float16 and jit.this_processor().reads_float16
    )
    return known and W.is_contiguous() and W.shape[1] % RUN == 0


def float_product(W: Tensor, x: Tensor) -> Tensor:
    """For a few rows. It widens W's elements as it reads them, where torch would first copy all of W."""
    return _multiply(W, x, panel=1 if len(x) == 1 else 4)


def kind_of(weight: Tiles | Tensor) -> Packed | torch.dtype:
    return weight.dtype if isinstance(weight, Tensor) else Packed.of(weight.layout)


def kernel_for(kind: Packed | torch.dtype, rows: int, processor: jit.Processor) -> jit.Compiled:
    return packed_kernel(kind, rows, processor) if isinstance(kind, Packed) else float_kernel(kind, rows, processor)


def describe(weight: Tiles | Tensor, bias: Tensor | None = None) -> np.ndarray:
    """The record that a kernel reads. The caller keeps the tensors alive."""
    if isinstance(weight, Tensor):
        parts, sizes = {"weights": weight}, (*weight.shape, 1.0)
    else:
        layout = weight.layout
        parts, sizes = {"weights": weight.words, **weight.numbers}, (layout.outputs, layout.inputs, layout.unit)
    addresses = (address(parts.get(name)) for name in ("weights", *TENSORS))
    return np.array((*addresses, address(bias), *sizes), MATRIX)


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _multiply(weight: Tiles | Tensor, x: Tensor, panel: int) -> Tensor:
    matrix, kind, processor = describe(weight), kind_of(weight), jit.this_processor()
    *_, outputs, inputs, _ = matrix.item()
    if x.shape[1] != inputs:  # a kernel would read past the end
        raise RuntimeError(f"A layer with {inputs} inputs was given {x.shape[1]}.")
    y = torch.empty(len(x), outputs + -outputs % TILE, dtype=torch.float32, device="cpu")
    rows, wide = len(x), x.float().contiguous()
    count = torch.get_num_threads() if rows * outputs * inputs >= ALONE_BELOW else 1
    parts = 1 if rows >= 8 * count * panel else count
    rounding = (0, 0, 0)
    if isinstance(kind, Packed):
        rounding = (rounding_kernel(kind.block, processor).address, inputs // kind.block, block_bytes(kind.block))
    kernel = kernel_for(kind, panel, processor).address
    job = np.array((0, kernel, matrix.ctypes.data, address(wide), address(y), rows, panel, parts, *rounding), JOB)
    threads.run(_worker(), job.ctypes.data, count)
    return y[:, :outputs].to(x.dtype).contiguous()


def multiply_panels(job_address: int) -> None:
    job = array_at(job_address, 1, JOB)[0]
    matrix = array_at(job.matrix, 1, MATRIX)[0]
    rounded = np.zeros((job.blocks, job.panel * job.block_bytes), np.uint8)
    x_stride, y_stride = 4 * matrix.inputs, 4 * (matrix.outputs + -matrix.outputs % TILE)
    while True:
        task = count_up(job_address)
        row = task // job.parts * job.panel
        if row >= job.rows:
            break
        first, last = share(matrix.outputs, TILE, task % job.parts, job.parts)
        x, stride, rows = job.x + row * x_stride, x_stride, min(job.panel, job.rows - row)
        if job.rounding:
            call_kernel(job.rounding, 0, x, stride, rows, rounded.ctypes.data, rounded.strides[0], 0, matrix.inputs)
            x, stride = np.int64(rounded.ctypes.data), rounded.strides[0]
        call_kernel(job.kernel, job.matrix, x, stride, rows, job.y + row * y_stride, y_stride, first, last)


@cache
def _worker() -> Any:
    return compile_worker(multiply_panels)
