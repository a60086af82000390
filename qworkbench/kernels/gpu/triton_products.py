"""Launch the Triton kernels: cut a product into enough programs to fill the device."""

import math
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from qworkbench.grids.common.lattice import Lattice
from qworkbench.grids.common.levels import Table
from qworkbench.grids.common.qparams import TENSORS
from qworkbench.hardware.devices import dtype_name
from qworkbench.kernels.gpu import kernels
from qworkbench.kernels.tiles import RUN, Tiles, in_nibbles, plus

DECODING_ROWS = 16
OUTPUTS, RUNS, ELEMENTS = 64, 16, 256
PROGRAMS_PER_CORE = 4
FUSED = {"enable_fp_fusion": True}  # a multiply and an add may be one instruction


def triton_product(tiles: Tiles, x: Tensor, bias: Tensor | None) -> Tensor:
    layout, (cores, has_bfloat16) = tiles.layout, _hardware(x.device)
    if x.shape[1] != layout.inputs:  # a kernel would read past the end
        raise RuntimeError(f"A layer with {layout.inputs} inputs was given {x.shape[1]}.")
    if x.dtype == torch.bfloat16 and not has_bfloat16:
        return triton_product(tiles, x.float(), None if bias is None else bias.float()).to(x.dtype)
    rows, outputs, inputs = len(x), layout.outputs, layout.inputs
    if rows == 1:
        kernel, step = kernels.one_row, RUNS * RUN
        settings = {"BLOCK": math.gcd(layout.group, RUN), "RUNS": RUNS, "OUTPUTS": OUTPUTS}
    else:
        kernel, step = kernels.many_rows, math.gcd(layout.group, 64)
        panel = 16 if rows <= DECODING_ROWS else 64 if rows < 256 else 128
        settings = {"BLOCK": step, "ROWS": panel, "OUTPUTS": OUTPUTS, "rows": rows}
    blocks, panels = cdiv(outputs, OUTPUTS), cdiv(rows, settings.get("ROWS", 1))
    wanted = cdiv(PROGRAMS_PER_CORE * cores, blocks) if rows <= DECODING_ROWS else 1
    per_split = cdiv(cdiv(inputs, step), wanted) * step
    splits = cdiv(inputs, per_split)

    y = x.new_empty(rows, outputs)
    sums = y if splits == 1 else x.new_empty(splits, rows, outputs, dtype=torch.float32)
    own = {"x": x.contiguous(), "bias": bias if splits == 1 else None, "y": sums, "per_split": per_split}
    with torch.cuda.device_of(x):
        kernel[blocks, splits, panels](**_weight_arguments(tiles), **own, **settings, **FUSED)
        if splits > 1:
            kernels.add_splits[(cdiv(y.numel(), ELEMENTS),)](
                sums, bias, y, outputs, y.numel(), splits, ELEMENTS, **FUSED
            )
    return y


def expanded_product(tiles: Tiles, x: Tensor, bias: Tensor | None) -> Tensor:
    """With many rows, writing out the weight costs little beside the product, and cuBLAS is hard to beat."""
    layout = tiles.layout
    dtype = x.dtype if x.dtype != torch.bfloat16 or _hardware(x.device)[1] else torch.float32
    transposed, block = x.new_empty(layout.inputs, layout.outputs, dtype=dtype), math.gcd(layout.group, 64)
    with torch.cuda.device_of(x):
        grid = cdiv(layout.outputs, OUTPUTS), layout.inputs // block
        kernels.expand[grid](**_weight_arguments(tiles), y=transposed, BLOCK=block, OUTPUTS=OUTPUTS, **FUSED)
    return plus((x.to(dtype) @ transposed).to(x.dtype), bias)


def _weight_arguments(tiles: Tiles) -> dict[str, Any]:
    layout, grid = tiles.layout, tiles.layout.scheme.kind
    levels = grid.levels(layout.scheme.bits, tiles.words.device)
    lattice = levels if isinstance(levels, Lattice) else None
    numbers = {**tiles.numbers, "zeros": tiles.numbers["scales"]} if in_nibbles(grid) else tiles.numbers
    return {
        "words": tiles.words,
        **{name: numbers.get(name) for name in TENSORS},
        "table": lattice.vectors if lattice else levels.levels if isinstance(levels, Table) else None,
        "outputs": layout.outputs,
        "inputs": layout.inputs,
        "group": layout.group,
        "unit": layout.unit,
        "BITS": layout.scheme.code_bits,
        "LATTICE": lattice and (lattice.dim, lattice.vectors.shape[1], lattice.index_bits),
        "HELD": "nibble" if in_nibbles(grid) else dtype_name(layout.held),
        "OFFSETS": grid.offsets,
        "SHARING": (grid.super_block or layout.group) // layout.group,
    }


def _hardware(device: torch.device) -> tuple[int, bool]:
    """How many multiprocessors it has, and whether it computes in bfloat16."""
    properties = torch.cuda.get_device_properties(device)
    return properties.multi_processor_count, properties.major >= 8
