"""GGUF's blocks, to and from our weights. Each grid packs its own, and nothing is rounded in either direction."""

import torch
from torch import Tensor

from qworkbench.grids import GRIDS, QParams, QuantizedWeight, Scheme

# By dtype: its number as a tensor's type, and as a whole file's.
FLOAT_TYPES = {torch.float32: (0, 0), torch.float16: (1, 1), torch.bfloat16: (30, 32)}


def gguf_grids() -> dict[str, tuple[int, int]]:
    """The same numbers for each grid that GGUF holds, in the order of its types."""
    return dict(sorted(((name, grid.gguf) for name, grid in GRIDS.items() if grid.gguf), key=lambda pair: pair[1]))


def integers_grid(bits: int, symmetric: bool = True) -> str | None:
    """GGUF's simplest grid for integers of this width."""
    simple = (grid for grid in GRIDS.values() if grid.gguf and grid.integer and not grid.super_block)
    return next((grid.name for grid in simple if grid.bits == bits and grid.offsets != symmetric), None)


def block_grid(scheme: Scheme) -> str | None:
    """The grid whose blocks hold this scheme's codes. A larger group only repeats its scale."""
    if scheme.kind.plain:
        return integers_grid(scheme.bits) if scheme.symmetric else None
    return scheme.grid if scheme.kind.gguf else None


def block_bytes(grid: str, outputs: int, inputs: int) -> int:
    return Scheme.of_grid(grid).stored_bits(outputs, inputs, 16) // 8


def encode(weight: QuantizedWeight) -> Tensor:
    """(outputs, bytes) of uint8."""
    qparams, (outputs, inputs) = weight.qparams, weight.shape
    scheme = Scheme.of_grid(str(block_grid(qparams.scheme)))
    if qparams.scheme.kind.plain:
        repeats = scheme.groups(inputs) // qparams.scheme.groups(inputs)
        qparams = QParams(scheme, qparams.sizes.half().repeat_interleave(repeats, 1))
    blocks = _in_rows(QuantizedWeight(weight.codes, qparams), outputs * inputs // scheme.kind.block)
    fields = scheme.kind.to_blocks(blocks.codes, blocks.qparams)
    # Flat first: a single column counts as contiguous whatever its stride, and then cannot be viewed as bytes.
    as_bytes = [field.contiguous().flatten().view(torch.uint8).view(len(field), -1) for field in fields]
    return torch.cat(as_bytes, 1).view(outputs, -1)


def decode(name: str, data: Tensor) -> QuantizedWeight:
    """data: (outputs, bytes) of uint8."""
    blocks = data.reshape(-1, block_bytes(name, 1, GRIDS[name].block))
    return _in_rows(GRIDS[name].from_blocks(blocks, Scheme.of_grid(name)), len(data))


def _in_rows(weight: QuantizedWeight, rows: int) -> QuantizedWeight:
    return QuantizedWeight(weight.codes.reshape(rows, -1), weight.qparams.mapped(lambda each: each.reshape(rows, -1)))
