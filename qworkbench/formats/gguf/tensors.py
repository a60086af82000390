"""Turn our tensors and packed layers into the bytes of a file's tensor, and back. Nothing is rounded either way."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from qworkbench.formats.gguf import blocks
from qworkbench.formats.gguf.header import Entry
from qworkbench.formats.gguf.layout import FileTensor
from qworkbench.grids import GRIDS, QuantizedWeight
from qworkbench.layers.packed_linear import PackedLinear

DTYPES = {number: dtype for dtype, (number, _) in blocks.FLOAT_TYPES.items()}


def to_file(tensor: FileTensor, sources: Sequence[PackedLinear | Tensor], dtype: torch.dtype) -> Tensor:
    """Its bytes. `sources` are what its keys name, and `dtype` is for those in float."""
    parts = [_part(tensor, source, dtype) for source in sources] or [torch.zeros(tensor.shape, dtype=dtype)]
    return (torch.stack(parts) if len(parts) > 1 else parts[0]).contiguous().view(-1).view(torch.uint8)


def from_file(
    pieces: Sequence[FileTensor], entries: Mapping[str, Entry]
) -> Iterator[tuple[str, QuantizedWeight | Tensor]]:
    """By key, our tensors that these pieces hold between them. One in float has yet to be given its own shape.

    Blocks that we have no grid for are expanded to floats. So are pieces of one matrix that differ in type.
    """
    first, types = pieces[0], {entries[piece.name].type for piece in pieces}
    grids = {number: grid for grid, (number, _) in blocks.gguf_grids().items()}
    is_turned = any(piece.turned and len(piece.shape) > 2 for piece in pieces)
    grid = grids.get(min(types)) if len(types) == 1 and not is_turned else None
    data = [entries[p.name].read() if grid else _floats(p, entries[p.name]) for p in pieces]
    for index, key in enumerate(first.keys):
        own = [_slice(piece, stack, index) for piece, stack in zip(pieces, data, strict=True)]
        if first.rows is not None:
            own = [_in_order(own, [piece.rows for piece in pieces], 0)]
        if grid:
            yield key, _weight(grid, own[0], first.columns)
        else:
            values = own[0] if first.columns is None else _in_order(own, [piece.columns for piece in pieces], -1)
            yield key, first.change[1](values) if first.change else values


def read_floats(entry: Entry) -> Tensor:
    if entry.type in DTYPES:
        return entry.read().view(DTYPES[entry.type])
    from gguf import GGMLQuantizationType, dequantize

    return torch.from_numpy(dequantize(entry.read().numpy(), GGMLQuantizationType(entry.type)))


def _part(tensor: FileTensor, source: PackedLinear | Tensor, dtype: torch.dtype) -> Tensor:
    data = blocks.encode(source.quantized_weight()).cpu() if isinstance(source, PackedLinear) else source.to(dtype)
    data = data if tensor.rows is None else data[tensor.rows]
    if isinstance(source, PackedLinear):
        if tensor.columns is None:
            return data
        block = GRIDS[str(blocks.block_grid(source.scheme))].block
        return data.view(len(data), len(tensor.columns) // block, -1)[:, tensor.columns[::block] // block]
    data = data if tensor.columns is None else data[..., tensor.columns]
    data = tensor.change[0](data) if tensor.change else data
    return data.reshape(*tensor.shape[:-2], tensor.shape[-1], -1).mT if tensor.turned else data


def _floats(piece: FileTensor, entry: Entry) -> Tensor:
    values = read_floats(entry)
    return values.mT if piece.turned else values


def _slice(piece: FileTensor, data: Tensor, index: int) -> Tensor:
    """One key's rows."""
    return data if data.dim() < 3 else data.flatten(0, 1).chunk(len(piece.keys))[index]


def _in_order(parts: Sequence[Tensor], places: Sequence[Tensor | None], axis: int) -> Tensor:
    """Undo a selection, by which the `parts` were taken from these `places` along an axis."""
    taken = torch.cat([own for own in places if own is not None])
    order = torch.zeros(int(taken.max()) + 1, dtype=torch.long).scatter_(0, taken, torch.arange(len(taken)))
    return torch.cat([*parts], axis).index_select(axis, order)


def _weight(grid: str, data: Tensor, columns: Tensor | None) -> QuantizedWeight:
    """Columns go back to their places in whole blocks if they can. Otherwise the weight keeps their order."""
    if columns is None:
        return blocks.decode(grid, data)
    runs = columns.view(-1, GRIDS[grid].block)
    if (runs.diff() == 1).all():
        return blocks.decode(grid, data.view(len(data), len(runs), -1)[:, runs[:, 0].argsort()].flatten(1))
    weight = blocks.decode(grid, data)
    scattered = replace(weight.qparams, scheme=replace(weight.qparams.scheme, scattered=True))
    return QuantizedWeight(weight.codes, scattered, columns)
