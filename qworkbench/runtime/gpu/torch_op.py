"""torch's own product for 4-bit integers. It is private to torch, and has a layout of its own."""

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from qworkbench.quant.grid import QuantizedWeight
from qworkbench.runtime.tiles import Layout, Tiles, plus

GROUPS = (256, 128, 64, 32)

_repacked = WeakTensorKeyDictionary()  # by a layer's words, for as long as those live


def fits_torch_op(layout: Layout, device: torch.device, dtype: torch.dtype) -> bool:
    return (
        layout.scheme.grid == "int"
        and layout.scheme.bits <= 4
        and layout.group % GROUPS[-1] == 0
        and layout.outputs % 16 == 0
        and dtype == torch.bfloat16
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def torch_int4_product(tiles: Tiles, x: Tensor, bias: Tensor | None) -> Tensor:
    if tiles.words not in _repacked:
        codes, group, table = as_int4(tiles.weight())
        inner_tiles = next(count for count in (8, 4, 2) if tiles.layout.inputs % (16 * count) == 0)
        packed = torch.ops.aten._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], inner_tiles)
        _repacked[tiles.words] = packed, group, table
    return plus(torch._weight_int4pack_mm(x.contiguous(), *_repacked[tiles.words]), bias)


def as_int4(weight: QuantizedWeight) -> tuple[Tensor, int, Tensor]:
    """The codes, group size and table with which the op's (code − 8) × scale + offset gives this weight."""
    grid = weight.grid
    our_group = weight.codes.shape[1] // grid.scales.shape[1]
    group = next(size for size in GROUPS if our_group % size == 0)
    # Moving narrower codes to the middle of 0..15 makes a symmetric grid's offset exactly 0.
    shift = 8 - 2 ** (grid.scheme.bits - 1)
    table = torch.stack([grid.sizes, (8 - shift - grid.zero_codes) * grid.sizes], -1)
    table = table.repeat_interleave(our_group // group, 1).transpose(0, 1).bfloat16().contiguous()
    return (weight.codes + shift).contiguous(), group, table
