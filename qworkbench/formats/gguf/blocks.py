"""GGUF's blocks, to and from our codes and grids. Nothing is rounded in either direction.

A block is its scales and then its codes, in bytes. Two codes share a byte, but not neighbours: the first half of a
run has the low nibbles, and the second half the high ones. Any further bits are stored apart.
"""

import torch
from torch import Tensor

from qworkbench.grids.common.packing import pack, unpack
from qworkbench.grids.common.qparams import QParams, QuantizedWeight
from qworkbench.grids.common.scheme import GRIDS, Scheme
from qworkbench.grids.common.super_blocks import LEAST_HALF

# By grid: its number as a tensor's type, and as a whole file's.
TYPES = {"q4_0": (2, 2), "q4_1": (3, 3), "q5_0": (6, 8), "q8_0": (8, 7), "q4_k": (12, 15), "q6_k": (14, 18)}
FLOAT_TYPES = {torch.float32: (0, 0), torch.float16: (1, 1), torch.bfloat16: (30, 32)}
FOR_INTEGERS = {4: "q4_0", 5: "q5_0", 8: "q8_0"}


def block_grid(scheme: Scheme) -> str | None:
    """The grid whose blocks hold this scheme's codes. A larger group only repeats its scale."""
    if scheme.grid == "int":
        return FOR_INTEGERS.get(scheme.bits) if scheme.symmetric else None
    return scheme.grid if scheme.grid in TYPES else None


def block_bytes(grid: str, outputs: int, inputs: int) -> int:
    return Scheme.of_grid(grid).stored_bits(outputs, inputs, 16) // 8


def encode(weight: QuantizedWeight) -> Tensor:
    """(outputs, bytes) of uint8."""
    name, (outputs, inputs) = str(block_grid(weight.qparams.scheme)), weight.codes.shape
    scheme, grid = Scheme.of_grid(name), weight.qparams
    block = scheme.kind.super_block or 32
    codes = weight.codes.reshape(-1, block)
    scales = grid.sizes.repeat_interleave(scheme.groups(inputs) // grid.sizes.shape[1], 1).reshape(len(codes), -1)
    offsets = (grid.zero_codes * grid.sizes).reshape(len(codes), -1) if scheme.kind.offsets else scales

    if name == "q4_k":
        (d, sc), (dmin, mn) = (_factored(numbers, 0, 63) for numbers in (scales, offsets))
        sc, mn = sc.to(torch.uint8), mn.to(torch.uint8)
        early = [six[:, :4] | six[:, 4:] >> 4 << 6 for six in (sc, mn)]  # with the top bits of the later four
        fields = [_halves(d), _halves(dmin), *early, sc[:, 4:] & 15 | mn[:, 4:] << 4, _folded(codes, 4, 64)]
    elif name == "q6_k":
        d, sc = _factored(scales, -128, 127)
        fields = [
            _folded(codes & 15, 4, 128),
            _folded(codes >> 4, 2, 128),
            sc.to(torch.int8).view(torch.uint8),
            _halves(d),
        ]
    elif name == "q8_0":
        fields = [_halves(scales), codes ^ 128]
    elif name == "q5_0":
        fields = [_halves(scales), pack(codes >> 4, 1).view(torch.uint8), _folded(codes & 15, 4, 32)]
    else:
        fields = [_halves(scales), *([_halves(-offsets)] if name == "q4_1" else []), _folded(codes, 4, 32)]
    return torch.cat(fields, 1).view(outputs, -1)


def decode(name: str, data: Tensor) -> QuantizedWeight:
    """data: (outputs, bytes) of uint8."""
    blocks, offsets = data.reshape(-1, block_bytes(name, 1, GRIDS[name].super_block or 32)), None
    if name == "q4_k":
        d, dmin, first, second, shared, nibbles = blocks.split([2, 2, 4, 4, 4, 128], 1)
        sc = torch.cat([first & 63, shared & 15 | first >> 6 << 4], 1)
        mn = torch.cat([second & 63, shared >> 4 | second >> 6 << 4], 1)
        step, codes = _floats(d), _unfolded(nibbles, 4, 64)
        scales, offsets = step * sc, _floats(dmin) * mn
    elif name == "q6_k":
        nibbles, pairs, sc, d = blocks.split([128, 64, 16, 2], 1)
        scales, codes = _floats(d) * sc.view(torch.int8), _unfolded(nibbles, 4, 128) | _unfolded(pairs, 2, 128) << 4
    else:
        scales = step = _floats(blocks[:, :2])
        codes = blocks[:, 2:] ^ 128 if name == "q8_0" else _unfolded(blocks[:, -16:], 4, 32)
        if name == "q5_0":
            codes |= unpack(blocks[:, 2:6], 1, 32) << 4
        if name == "q4_1":
            offsets = -_floats(blocks[:, 2:4])

    zeros = None
    if offsets is not None:
        # A zero point is an offset over a scale. Where that is 0, the code 0 with any other scale means the same.
        flat = scales == 0
        codes = codes.view(*scales.shape, 32).masked_fill(flat[..., None], 0)
        scales = torch.where(flat, torch.where(step == 0, LEAST_HALF, step), scales)
        zeros = (offsets / scales).view(len(data), -1)
    scales = scales if GRIDS[name].super_block else scales.half()
    return QuantizedWeight(
        codes.reshape(len(data), -1), QParams(Scheme.of_grid(name), scales.view(len(data), -1), zeros)
    )


def _halves(numbers: Tensor) -> Tensor:
    return numbers.half().view(torch.uint8)


def _floats(halves: Tensor) -> Tensor:
    return halves.clone(memory_format=torch.contiguous_format).view(torch.float16).float()


def _folded(codes: Tensor, bits: int, run: int) -> Tensor:
    """Cut each run into as many parts as fit in a byte, and lay them one over another."""
    parts = codes.reshape(len(codes), -1, 8 // bits, run * bits // 8).unbind(2)
    return sum((part << index * bits for index, part in enumerate(parts[1:], 1)), parts[0]).flatten(1)


def _unfolded(data: Tensor, bits: int, run: int) -> Tensor:
    runs = data.reshape(len(data), -1, run * bits // 8)
    return torch.stack([runs >> shift & 2**bits - 1 for shift in range(0, 8, bits)], 2).flatten(1)


def _factored(numbers: Tensor, least: int, most: int) -> tuple[Tensor, Tensor]:
    """Each row as a float16 step times whole numbers, as it was made. Its largest is nearly always the first tried."""
    largest = numbers.gather(1, numbers.abs().argmax(1, keepdim=True))
    steps, wholes, left = torch.zeros_like(largest), torch.zeros_like(numbers), largest[:, 0].nonzero()[:, 0]
    for whole in (most, *([least] if least else []), *range(most - 1, 0, -1)):
        step = (largest[left] / whole).half().float()
        tried = (numbers[left] / step).round().clamp(least, most)
        exact = ((tried * step - numbers[left]).abs() <= 1e-6 * largest[left].abs()).all(1)
        steps[left[exact]], wholes[left[exact]], left = step[exact], tried[exact], left[~exact]
        if not len(left):
            break
    return steps, wholes
