"""How a packed weight lies in memory. Every kernel, on every device, reads this one copy.

Outputs are taken 16 at a time, a *tile*, and the tile's words are interleaved. So one vector load brings a
word for each of 16 outputs, and no sum across a vector is ever needed.

Each word is two halves of 16 bits. Along a row, the low halves make a little-endian stream of the even
codes, and the high halves one of the odd codes. So a shift and a mask turn a word into two neighbouring
codes as 16-bit integers, ready to multiply. A *run* of 32 codes of b bits fills exactly b words.

Codes that stand for several weights are too wide for that, and are simply one stream along the row.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from qworkbench.grids import Grid, QParams, QuantizedWeight, Scheme
from qworkbench.grids.common.lattice import Lattice
from qworkbench.grids.common.packing import pack, unpack
from qworkbench.hardware.precision import cast

TILE = 16
RUN = 32
EXPANDED_AT_ONCE = 2**22
CPU = torch.device("cpu")


def expanded_at_once(device: torch.device) -> int:
    """How many weights to hold as floats for one product. On an accelerator, each part costs launches."""
    return EXPANDED_AT_ONCE * (1 if device.type == "cpu" else 16)


def in_nibbles(grid: Grid) -> bool:
    """Whether a group's scale and offset are held in one byte of `scales`, the offset in its high half."""
    return grid.offsets and grid.scale_bits == 4


@dataclass(frozen=True)
class Layout:
    """All that there is to know of a tiled weight, but for its numbers.

    held: the dtype of the scales and zero points in memory, the narrowest that changes none of them.
    stored: each tensor of the `QParams` by name, with the dtype that it came in, and goes back to.
    """

    scheme: Scheme
    outputs: int
    inputs: int
    unit: float
    held: torch.dtype
    stored: tuple[tuple[str, torch.dtype], ...]

    @property
    def group(self) -> int:
        return self.scheme.group_size or self.inputs

    @cached_property
    def kind(self) -> "Layout":
        """What it shares with every layer that the same kernel suits. Each NVFP4 layer has a unit of its own."""
        return replace(self, unit=1.0)

    @property
    def is_regular(self) -> bool:
        """Whether it has a code for each weight or a lattice, and sizes that kernels can step through."""
        known = self.scheme.kind.dim == 1 or isinstance(self.scheme.kind.levels(self.scheme.bits, CPU), Lattice)
        return known and self.inputs % RUN == 0 and self.group % 16 == 0

    def held_as(self, name: str) -> torch.dtype:
        return torch.float16 if name.startswith("super") else self.held


@dataclass(frozen=True)
class Tiles:
    """words: (tiles, words, 16) of int32. numbers: the tensors of the `QParams`, each (tiles, its columns, 16).

    Those are held as integers with the same bits, because `model.to(dtype)` would round floats again.
    """

    layout: Layout
    words: Tensor
    numbers: Mapping[str, Tensor]

    @classmethod
    def of(cls, weight: QuantizedWeight) -> "Tiles":
        scheme, tensors = weight.qparams.scheme, weight.qparams.tensors
        floats = [tensor.float() for tensor in tensors.values()]
        exact = (d for d in (torch.bfloat16, torch.float16) if all(torch.equal(n.to(d).float(), n) for n in floats))
        held = torch.int8 if scheme.kind.super_block else next(exact, torch.float32)
        stored = tuple((name, tensor.dtype) for name, tensor in tensors.items())
        layout = Layout(scheme, *weight.shape, weight.qparams.unit, held, stored)
        numbers = {name: n.to(layout.held_as(name)) for name, n in zip(tensors, floats, strict=True)}
        if in_nibbles(scheme.kind):
            numbers["scales"] = numbers["scales"] | numbers.pop("zeros") << 4
        tiled = {name: _interleaved(n.view(_INTEGERS[n.itemsize])) for name, n in numbers.items()}
        return cls(layout, _interleaved(_words(weight.codes, scheme)), tiled)

    def weight(self, rows: Tensor | None = None) -> QuantizedWeight:
        """The whole weight, or the rows at these indices."""
        layout, scheme = self.layout, self.layout.scheme

        def by_row(tiled: Tensor) -> Tensor:
            if rows is None:
                return tiled.transpose(1, 2).flatten(0, 1)[: layout.outputs].contiguous()
            return tiled[rows // TILE, :, rows % TILE].contiguous()

        held = {name: by_row(tiled).view(layout.held_as(name)) for name, tiled in self.numbers.items()}
        if in_nibbles(scheme.kind):
            held |= {"scales": held["scales"] & 15, "zeros": held["scales"] >> 4 & 15}
        tensors = {name: cast(held[name], dtype) for name, dtype in layout.stored}
        codes = _codes(by_row(self.words), scheme, layout.inputs // scheme.kind.dim)
        return QuantizedWeight(codes, QParams(scheme, unit=layout.unit, **tensors))

    def part(self, start: int, stop: int) -> "Tiles":
        """Some outputs, without a copy. `start` is a multiple of 16."""
        stop = min(stop, self.layout.outputs)
        own = slice(start // TILE, -(-stop // TILE))
        numbers = {name: tiled[own] for name, tiled in self.numbers.items()}
        return Tiles(replace(self.layout, outputs=stop - start), self.words[own], numbers)

    def plain_product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """The reference for every kernel: expand the weight, and multiply."""
        return plus(self.by_parts(lambda part: F.linear(x, part.weight().dequantize().to(x.dtype))), bias)

    def by_parts(self, product: Callable[["Tiles"], Tensor]) -> Tensor:
        """Multiply by some outputs at a time, so that a head is never expanded whole."""
        step = TILE * max(1, expanded_at_once(self.words.device) // (TILE * self.layout.inputs))
        parts = [product(self.part(start, start + step)) for start in range(0, self.layout.outputs, step)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


# From a weight, x of (rows, inputs) and any bias, to (rows, outputs) in x's dtype.
Product = Callable[[Tiles, Tensor, Tensor | None], Tensor]


def plus(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + bias


_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def _interleaved(by_row: Tensor) -> Tensor:
    padded = F.pad(by_row, (0, 0, 0, -len(by_row) % TILE))
    return padded.view(-1, TILE, padded.shape[1]).transpose(1, 2).contiguous()


def _words(codes: Tensor, scheme: Scheme) -> Tensor:
    codes, bits = F.pad(codes, (0, -codes.shape[1] % RUN)), scheme.code_bits
    if scheme.kind.dim > 1:
        return pack(codes, bits)
    units = codes.shape[1] // RUN * bits
    halves = [pack(codes[:, parity::2], bits).view(torch.int16)[:, :units] for parity in (0, 1)]
    return torch.stack(halves, -1).flatten(1).view(torch.int32)


def _codes(words: Tensor, scheme: Scheme, count: int) -> Tensor:
    halves, bits = words.view(torch.int16), scheme.code_bits
    if scheme.kind.dim > 1:
        return unpack(words, bits, count)
    pairs = words.shape[1] // bits * RUN // 2
    return torch.stack([unpack(halves[:, p::2].contiguous(), bits, pairs) for p in (0, 1)], -1).flatten(1)[:, :count]
