"""Launch the Triton kernels: cut a product into enough programs to fill the device."""

import math
from dataclasses import dataclass
from functools import cache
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

OUTPUTS, ELEMENTS = 64, 256
FUSED = {"enable_fp_fusion": True}  # a multiply and an add may be one instruction


@dataclass(frozen=True)
class Card:
    """`cores` are its multiprocessors, and `generation` the first figure of its compute capability."""

    cores: int
    generation: int

    def computes_in(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if dtype == torch.bfloat16 and self.generation < 8 else dtype


def triton_product(tiles: Tiles, x: Tensor, bias: Tensor | None) -> Tensor:
    layout, card = tiles.layout, card_of(x.device)
    if x.shape[1] != layout.inputs:  # a kernel would read past the end
        raise RuntimeError(f"A layer with {layout.inputs} inputs was given {x.shape[1]}.")
    if card.computes_in(x.dtype) != x.dtype:
        return triton_product(tiles, x.float(), None if bias is None else bias.float()).to(x.dtype)
    x, y = x.contiguous(), x.new_empty(len(x), layout.outputs)
    x = x.clone() if x.data_ptr() % 16 else x  # it is read many bytes at a time
    with torch.cuda.device_of(x):
        (_one_row if len(x) == 1 else _many_rows)(tiles, x, bias, y, card)
    return y


def _one_row(tiles: Tiles, x: Tensor, bias: Tensor | None, y: Tensor, card: Card) -> None:
    programs, warps = len(tiles.words), warps_for(len(tiles.words), tiles.layout.inputs, card)
    settings = {"BLOCK": math.gcd(tiles.layout.group, RUN), "RUNS": 8 * warps, "num_warps": warps, "num_stages": 1}
    kernels.one_row[(programs,)](**_weight_arguments(tiles), x=x, bias=bias, y=y, **settings, **FUSED)


def warps_for(programs: int, inputs: int, card: Card) -> int:
    """A warp reads eight runs at a time. With few tiles, it takes more warps on each to keep memory busy."""
    return next((n for n in (4, 8) if programs * n >= 24 * card.cores or 8 * RUN * n >= inputs), 16)


def _many_rows(tiles: Tiles, x: Tensor, bias: Tensor | None, y: Tensor, card: Card) -> None:
    (rows, inputs), outputs = x.shape, tiles.layout.outputs
    settings, wanted = tile_for(tiles, x, card)
    step, blocks, panels = settings["BLOCK"], cdiv(outputs, settings["OUTPUTS"]), cdiv(rows, settings["ROWS"])
    per_split = cdiv(inputs // step, max(1, wanted // (blocks * panels))) * step
    splits = cdiv(inputs, per_split)
    sums = y if splits == 1 else x.new_empty(splits, rows, outputs, dtype=torch.float32)
    own = {"x": x, "bias": bias if splits == 1 else None, "y": sums, "per_split": per_split, "rows": rows}
    kernels.many_rows[blocks, splits, panels](**_weight_arguments(tiles), **own, **settings, **FUSED)
    if splits > 1:
        kernels.add_splits[(cdiv(y.numel(), ELEMENTS),)](sums, bias, y, outputs, y.numel(), splits, ELEMENTS, **FUSED)


def tile_for(tiles: Tiles, x: Tensor, card: Card) -> tuple[dict[str, int], int]:
    """A program's share of the product, and how many programs would fill the device.

    Triton uses tensor cores only for half precision, and not on a T4. Without them, a large share overflows the
    registers, and cuBLAS is left to do many rows.
    """
    tensor_cores = card.generation >= 8 and x.dtype != torch.float32
    whole_words = 16 % tiles.layout.scheme.code_bits == 0 and tiles.layout.scheme.kind.dim == 1
    step = math.gcd(x.shape[1], 16 if not tensor_cores else 64 if whole_words else 32)
    panel = 16 if len(x) <= 16 or not tensor_cores else 64
    return {"BLOCK": step, "ROWS": panel, "OUTPUTS": OUTPUTS, "num_warps": 4, "num_stages": 2}, 6 * card.cores


def expanded_product(tiles: Tiles, x: Tensor, bias: Tensor | None) -> Tensor:
    """With many rows, writing out the weight costs little beside the product, and cuBLAS is hard to beat."""
    layout, dtype = tiles.layout, card_of(x.device).computes_in(x.dtype)
    transposed = x.new_empty(layout.inputs, layout.outputs, dtype=dtype)
    with torch.cuda.device_of(x):
        grid = cdiv(layout.outputs, OUTPUTS), layout.inputs // RUN
        kernels.expand[grid](**_weight_arguments(tiles), y=transposed, BLOCK=RUN, OUTPUTS=OUTPUTS, **FUSED)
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
        "unit": layout.unit,
        "INPUTS": layout.inputs,
        "GROUP": layout.group,
        "BITS": layout.scheme.code_bits,
        "LATTICE": lattice and (lattice.dim, lattice.vectors.shape[1], lattice.index_bits),
        "HELD": "nibble" if in_nibbles(grid) else dtype_name(layout.held),
        "OFFSETS": grid.offsets,
        "SHARING": (grid.super_block or layout.group) // layout.group,
    }


@cache
def card_of(device: torch.device) -> Card:
    properties = torch.cuda.get_device_properties(device)
    return Card(properties.multi_processor_count, properties.major)
