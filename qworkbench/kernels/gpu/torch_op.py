"""torch's own product for 4-bit integers. It is private to torch, and has a layout of its own."""

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from qworkbench.grids import QuantizedWeight
from qworkbench.hardware.devices import free_memory
from qworkbench.kernels.tiles import Layout, Tiles

GROUPS = (256, 128, 64, 32)

_copies = WeakTensorKeyDictionary()  # by a layer's words, for as long as those live


def fits_torch_op(layout: Layout, device: torch.device, dtype: torch.dtype) -> bool:
    return (
        layout.scheme.kind.integer
        and layout.scheme.bits <= 4
        and layout.group % GROUPS[-1] == 0
        and layout.outputs % 16 == 0
        and dtype == torch.bfloat16
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def has_room(device: torch.device) -> bool:
    """The op needs its own copy of the codes. We allow that only while all that is loaded would fit twice."""
    return free_memory(device) > torch.cuda.memory_allocated(device)


def copy_of(tiles: Tiles) -> tuple[Tensor, int, Tensor] | None:
    """The op's arguments for this weight, made on first use and again if it is overwritten. None if they do not fit."""
    words = tiles.words
    version = 0 if words.is_inference() else words._version
    if words not in _copies or _copies[words][0] != version:
        _copies[words] = version, _repacked(tiles) if has_room(words.device) else None
    return _copies[words][1]


def copied_bytes(words: Tensor) -> int:
    copy = _copies.get(words, (0, None))[1]
    return 0 if copy is None else copy[0].nbytes + copy[2].nbytes


def _repacked(tiles: Tiles) -> tuple[Tensor, int, Tensor]:
    codes, group, table = as_int4(tiles.weight())
    inner_tiles = next(count for count in (8, 4, 2) if tiles.layout.inputs % (16 * count) == 0)
    return torch.ops.aten._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], inner_tiles), group, table


def as_int4(weight: QuantizedWeight) -> tuple[Tensor, int, Tensor]:
    """The codes, group size and table with which the op's (code − 8) × scale + offset gives this weight."""
    qparams = weight.qparams
    our_group = weight.codes.shape[1] // qparams.scales.shape[1]
    group = next(size for size in GROUPS if our_group % size == 0)
    # Moving narrower codes to the middle of 0..15 makes a symmetric grid's offset exactly 0.
    shift = 8 - 2 ** (qparams.scheme.bits - 1)
    table = torch.stack([qparams.sizes, (8 - shift - qparams.zero_codes) * qparams.sizes], -1)
    table = table.repeat_interleave(our_group // group, 1).transpose(0, 1).bfloat16().contiguous()
    return (weight.codes + shift).contiguous(), group, table
