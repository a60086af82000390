"""A grid is the set of values that each weight may take: its group's scale times one of a few levels.

Each run of `group_size` weights in a row has its own scale. Rounding every weight to the nearest level
of the min-max grid is the method "rtn".
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from qworkbench.grids.common.levels import Integers, Table, levels_of
from qworkbench.grids.common.scheme import GRIDS, Scheme
from qworkbench.grids.common.super_blocks import LARGEST_HALF, in_whole_steps

# The block formats store a scale in one byte: a bare exponent, or a small float.
# GGUF's are float16, and in its K grids a float16 times a whole number, which a float32 holds exactly.
SCALE_DTYPES = {"mxfp4": torch.float8_e8m0fnu, "nvfp4": torch.float8_e4m3fn}
SCALE_DTYPES |= {
    name: torch.float32 if k.super_block else torch.float16 for name, k in GRIDS.items() if k.integer and k.bits
}


@dataclass(frozen=True)
class QParams:
    """scales: (outputs, groups), in the dtype in which they are stored. They may be negative.

    zeros: (outputs, groups), the code that stands for 0. A symmetric grid has none, and uses the middle code.
    unit: a factor on all the scales, with which NVFP4 brings them into the range of a byte.
    """

    scheme: Scheme
    scales: Tensor
    zeros: Tensor | None = None
    unit: float = 1.0

    @cached_property
    def levels(self) -> Integers | Table:
        return levels_of(self.scheme.grid, self.scheme.bits, self.scales.device)

    @cached_property
    def sizes(self) -> Tensor:
        """The scales as they are applied, in float32."""
        return self.scales.float() * self.unit

    @cached_property
    def zero_codes(self) -> Tensor:
        return torch.full_like(self.sizes, 2 ** (self.scheme.bits - 1)) if self.zeros is None else self.zeros.float()

    def resized(self, sizes: Tensor) -> "QParams":
        """This grid, with the scales nearest to `sizes` that can be stored.

        Some grids store each zero point as an offset, zero × scale. It then moves to the nearest of those too.
        """
        kind = self.scheme.kind
        if kind.super_block:
            sharing = kind.super_block // (kind.group_size or 1)
            most = 63 if kind.offsets else 127  # six bits; or eight, with a sign
            scales = in_whole_steps(sizes.abs() if kind.offsets else sizes, sharing, 1, most)
        else:
            scales = storable(sizes / self.unit, self.scales.dtype)
        if not kind.offsets:
            return replace(self, scales=scales)
        offsets = (self.zero_codes * scales.float()).clamp(-LARGEST_HALF, LARGEST_HALF)
        offsets = in_whole_steps(offsets.clamp(min=0), sharing, 0, most) if kind.super_block else offsets.half().float()
        return replace(self, scales=scales, zeros=offsets / scales.float())

    def with_unit(self, unit: float) -> "QParams":
        """The nearest grid with this unit. Layers that a runtime joins into one matrix have to share theirs."""
        return replace(self, unit=unit).resized(self.sizes)

    def grouped(self, W: Tensor) -> Tensor:
        """(outputs, inputs) seen as (outputs, groups, group_size)."""
        return W.reshape(*self.scales.shape, -1)

    def nearest_steps(self, W: Tensor) -> Tensor:
        """The level nearest to each weight, grouped, in units of the scale."""
        return self.levels.snap_(self.grouped(W) / self.sizes[..., None], self.zero_codes[..., None])

    def errors(self, W: Tensor) -> Tensor:
        """What rounding to nearest adds to each weight, grouped."""
        return self.nearest_steps(W).mul_(self.sizes[..., None]).sub_(self.grouped(W))

    def weight(self, steps: Tensor) -> "QuantizedWeight":
        codes = self.levels.codes(self.grouped(steps), self.zero_codes[..., None])
        return QuantizedWeight(codes.flatten(1), self)

    def round(self, W: Tensor) -> "QuantizedWeight":
        return self.weight(self.nearest_steps(W))


@dataclass(frozen=True)
class QuantizedWeight:
    """What solvers return, and what kernels and formats take. codes: (outputs, inputs) of uint8.

    order: where groups are scattered, the input that each column of `codes` belongs to.
    """

    codes: Tensor
    qparams: QParams
    order: Tensor | None = None

    @classmethod
    def reordered(cls, codes: Tensor, qparams: QParams, order: Tensor) -> "QuantizedWeight":
        """From codes in the inputs' order, whose groups become runs of neighbours when taken in `order`."""
        if torch.equal(order, torch.arange(len(order), device=order.device)):
            return cls(codes, qparams)
        return cls(codes[:, order], replace(qparams, scheme=replace(qparams.scheme, scattered=True)), order)

    def in_place(self, columns: Tensor) -> Tensor:
        """Whatever runs along the columns of `codes`, in the inputs' order."""
        return columns if self.order is None else columns[..., self.order.argsort()]

    def steps(self) -> Tensor:
        """Each weight's level, grouped, in units of the scale."""
        return self.qparams.levels.values(self.qparams.grouped(self.codes), self.qparams.zero_codes[..., None])

    def dequantize(self) -> Tensor:
        return self.in_place(self.steps().mul_(self.qparams.sizes[..., None]).flatten(1))

    def rows(self, index: Tensor | slice) -> "QuantizedWeight":
        qparams = self.qparams
        zeros = None if qparams.zeros is None else _take(qparams.zeros, index)
        return replace(
            self, codes=self.codes[index], qparams=replace(qparams, scales=_take(qparams.scales, index), zeros=zeros)
        )

    def split(self, rows: list[int]) -> list["QuantizedWeight"]:
        """Part layers that were stacked to be solved as one matrix."""
        return [self.rows(slice(start, end)) for start, end in pairwise([0, *accumulate(rows)])]

    @staticmethod
    def stacked(parts: Sequence["QuantizedWeight"]) -> "QuantizedWeight":
        """The parts' grids must have one scheme and one unit."""
        first, grids = parts[0].qparams, [part.qparams for part in parts]
        scales = torch.cat([qparams.scales.float() for qparams in grids]).to(first.scales.dtype)
        zeros = [qparams.zeros for qparams in grids if qparams.zeros is not None]
        qparams = replace(first, scales=scales, zeros=torch.cat(zeros) if zeros else None)
        return QuantizedWeight(torch.cat([part.codes for part in parts]), qparams)


def _take(tensor: Tensor, index: Tensor | slice) -> Tensor:
    """A copy of some rows. It goes through float32, since torch cannot index every 8-bit float."""
    return tensor.float()[index].to(tensor.dtype, copy=True)


def storable(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Round scales to what a checkpoint will hold, before any code is chosen, and keep them off zero."""
    limits = torch.finfo(dtype)
    least = {torch.float16: 2.0**-24, torch.float8_e4m3fn: 2.0**-9}.get(dtype, max(limits.tiny, 2.0**-126))
    # Any scale holds a group of zeros; this one is exact in every dtype.
    sizes = torch.where(scales == 0, 2.0**-9, scales.abs()).clamp(least, limits.max)
    if dtype in (torch.float32, torch.bfloat16):
        # Some formats hold only float16 scales. Wherever it has a few bits left, choose values that it holds exactly.
        sizes = sizes.to(dtype).float()
        # Its smallest have so few that they are rounded up, or the largest weights would be clipped.
        halves = torch.where(sizes < 2.0**-14, (sizes * 2.0**24).ceil() * 2.0**-24, sizes.half().float())
        sizes = torch.where((sizes >= 2.0**-20) & (sizes <= LARGEST_HALF), halves, sizes)
    signed = dtype.itemsize > 1  # the block formats' scales have no sign
    return (torch.where(scales < 0, -sizes, sizes) if signed else sizes).to(dtype)


def group_range(W: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """Each group's least and greatest weight, stretched to include 0 so that 0 is always a level."""
    groups = W.reshape(W.shape[0], scheme.groups(W.shape[1]), -1)
    return groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)


def signed_scales(low: Tensor, high: Tensor, bits: int) -> Tensor:
    """Symmetric integers have one more level below zero than above. A signed scale gives it to the largest weight."""
    return torch.where(high > -low, high, low) / -(2 ** (bits - 1))


def min_max_qparams(W: Tensor, scheme: Scheme, dtype: torch.dtype) -> QParams:
    """Each kind's textbook grid: just wide enough to reach every weight of the group."""
    low, high = group_range(W, scheme)
    reach, levels = torch.maximum(-low, high), levels_of(scheme.grid, scheme.bits, W.device)
    dtype = SCALE_DTYPES.get(scheme.grid, dtype)
    if scheme.grid == "mxfp4":  # the standard's rule, which clips a weight that falls between 6 and 8
        return QParams(scheme, storable((reach.log2().floor() - 2).exp2(), dtype))
    if isinstance(levels, Table):
        sizes = reach / levels.levels[-1]
        # Checkpoints store the reciprocal of NVFP4's unit, so it is that which has to be a float32.
        widest = sizes.max().clamp(min=1e-30)
        unit = 1 / float(torch.finfo(dtype).max / widest) if scheme.grid == "nvfp4" and sizes.any() else 1.0
        return QParams(scheme, storable(sizes / unit, dtype), unit=unit)
    if scheme.grid != "int":  # GGUF's
        sizes = (high - low) / levels.top if scheme.kind.offsets else signed_scales(low, high, scheme.bits)
        sizes = reach / 127 if scheme.grid == "q8_0" else sizes
        zeros = (-low / sizes).nan_to_num(0) if scheme.kind.offsets else None
        return QParams(scheme, sizes.to(dtype), zeros).resized(sizes)
    if scheme.symmetric:
        return QParams(scheme, storable(2 * reach / levels.top, dtype))
    scales = storable((high - low) / levels.top, dtype)
    return QParams(scheme, scales, (-low / scales.float()).round().clamp(0, levels.top).to(torch.uint8))
