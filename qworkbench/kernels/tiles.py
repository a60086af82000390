"""How a packed weight lies in memory. Every kernel, on every device, reads this one copy.

Outputs are taken 16 at a time, a *tile*, and the tile's words are interleaved. So one vector load brings a
word for each of 16 outputs, and no sum across a vector is ever needed.

Each word is two halves of 16 bits. Along a row, the low halves make a little-endian stream of the even
codes, and the high halves one of the odd codes. So a shift and a mask turn a word into two neighbouring
codes as 16-bit integers, ready to multiply. A *run* of 32 codes of b bits fills exactly b words.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from qworkbench.grids.common.packing import pack, unpack
from qworkbench.grids.common.qparams import QParams, QuantizedWeight
from qworkbench.grids.common.scheme import Scheme

TILE = 16
RUN = 32
EXPANDED_AT_ONCE = 2**22


@dataclass(frozen=True)
class Layout:
    """All that there is to know of a tiled weight, but for its numbers.

    held: the dtype of the scales and zero points in memory, the narrowest that changes none of them.
    stored: the dtypes that they came in, and go back to.
    """

    scheme: Scheme
    outputs: int
    inputs: int
    unit: float
    held: torch.dtype
    stored: tuple[torch.dtype, torch.dtype]

    @property
    def group(self) -> int:
        return self.scheme.group_size or self.inputs

    @property
    def is_regular(self) -> bool:
        """Whether its sizes are ones that kernels can step through."""
        return self.inputs % RUN == 0 and self.group % 16 == 0


@dataclass(frozen=True)
class Tiles:
    """words: (tiles, words, 16) of int32. scales, zeros: (tiles, groups, 16).

    Scales and zeros are held as integers with the same bits, because `model.to(dtype)` would round floats again.
    """

    layout: Layout
    words: Tensor
    scales: Tensor
    zeros: Tensor | None

    @classmethod
    def of(cls, weight: QuantizedWeight) -> "Tiles":
        qparams, (outputs, inputs) = weight.qparams, weight.codes.shape
        numbers = [tensor.float() for tensor in (qparams.scales, qparams.zeros) if tensor is not None]
        held = next(
            (d for d in (torch.bfloat16, torch.float16) if all(torch.equal(n.to(d).float(), n) for n in numbers)),
            torch.float32,
        )
        scales, *zeros = (_interleaved(n.to(held).view(_INTEGERS[held.itemsize])) for n in numbers)
        stored = qparams.scales.dtype, torch.uint8 if qparams.zeros is None else qparams.zeros.dtype
        layout = Layout(qparams.scheme, outputs, inputs, qparams.unit, held, stored)
        return cls(layout, _interleaved(_words(weight.codes, qparams.scheme.bits)), scales, zeros[0] if zeros else None)

    def weight(self, rows: Tensor | None = None) -> QuantizedWeight:
        """The whole weight, or the rows at these indices."""
        layout = self.layout

        def by_row(tiled: Tensor) -> Tensor:
            if rows is None:
                return tiled.transpose(1, 2).flatten(0, 1)[: layout.outputs].contiguous()
            return tiled[rows // TILE, :, rows % TILE].contiguous()

        def numbers(tiled: Tensor, dtype: torch.dtype) -> Tensor:
            return by_row(tiled).view(layout.held).to(dtype)

        zeros = None if self.zeros is None else numbers(self.zeros, layout.stored[1])
        qparams = QParams(layout.scheme, numbers(self.scales, layout.stored[0]), zeros, layout.unit)
        return QuantizedWeight(_codes(by_row(self.words), layout.scheme.bits, layout.inputs), qparams)

    def part(self, start: int, stop: int) -> "Tiles":
        """Some outputs, without a copy. `start` is a multiple of 16."""
        stop = min(stop, self.layout.outputs)
        own = slice(start // TILE, -(-stop // TILE))
        zeros = None if self.zeros is None else self.zeros[own]
        return Tiles(replace(self.layout, outputs=stop - start), self.words[own], self.scales[own], zeros)

    def plain_product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """The twin of every kernel: expand the weight, and multiply."""
        return plus(self.by_parts(lambda part: F.linear(x, part.weight().dequantize().to(x.dtype))), bias)

    def by_parts(self, product: Callable[["Tiles"], Tensor]) -> Tensor:
        """Multiply by some outputs at a time, so that a head is never expanded whole."""
        step = TILE * max(1, EXPANDED_AT_ONCE // (TILE * self.layout.inputs))
        parts = [product(self.part(start, start + step)) for start in range(0, self.layout.outputs, step)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


# From a weight, x of (rows, inputs) and any bias, to (rows, outputs) in x's dtype.
Product = Callable[[Tiles, Tensor, Tensor | None], Tensor]


def plus(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + bias


_INTEGERS = {2: torch.int16, 4: torch.int32}


def _interleaved(by_row: Tensor) -> Tensor:
    padded = F.pad(by_row, (0, 0, 0, -len(by_row) % TILE))
    return padded.view(-1, TILE, padded.shape[1]).transpose(1, 2).contiguous()


def _words(codes: Tensor, bits: int) -> Tensor:
    codes = F.pad(codes, (0, -codes.shape[1] % RUN))
    units = codes.shape[1] // RUN * bits
    halves = [pack(codes[:, parity::2], bits).view(torch.int16)[:, :units] for parity in (0, 1)]
    return torch.stack(halves, -1).flatten(1).view(torch.int32)


def _codes(words: Tensor, bits: int, count: int) -> Tensor:
    halves = words.view(torch.int16)
    pairs = words.shape[1] // bits * RUN // 2
    return torch.stack([unpack(halves[:, p::2].contiguous(), bits, pairs) for p in (0, 1)], -1).flatten(1)[:, :count]
