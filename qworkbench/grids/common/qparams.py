"""What a grid has fitted to a layer, and the codes that were chosen on it. Both are kept as a file stores them.

Each run of `group_size` weights in a row has its own scale.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from qworkbench.grids.common.levels import Levels
from qworkbench.grids.common.scheme import Scheme
from qworkbench.hardware.precision import cast

LEAST_HALF = 2.0**-24
LARGEST_HALF = torch.finfo(torch.float16).max
TENSORS = ("scales", "zeros", "super_scales", "super_zeros")


@dataclass(frozen=True)
class QParams:
    """scales: (outputs, groups), in the dtype in which they are stored. They may be negative.

    zeros: (outputs, groups), the code that stands for 0; or on a grid with offsets, what is subtracted from the group.
        A symmetric grid has none, and uses the middle code.
    unit: a factor on all the scales, with which NVFP4 brings them into the range of a byte.
    super_scales, super_zeros: (outputs, super-blocks) of float16. With these, scales and zeros count whole steps.
    """

    scheme: Scheme
    scales: Tensor
    zeros: Tensor | None = None
    unit: float = 1.0
    super_scales: Tensor | None = None
    super_zeros: Tensor | None = None

    @cached_property
    def levels(self) -> Levels:
        """The grid's levels, on the device of the scales."""
        return self.scheme.kind.levels(self.scheme.bits, self.scales.device)

    @cached_property
    def sizes(self) -> Tensor:
        """The scales as they are applied, in float32."""
        return _times(self.scales, self.super_scales) * self.unit

    @cached_property
    def zero_codes(self) -> Tensor:
        """Each group's zero point in units of its scale, in float32. A symmetric grid's is the middle code."""
        if self.zeros is None:
            return torch.full_like(self.sizes, 2 ** (self.scheme.bits - 1))
        return self.offsets / self.sizes if self.scheme.kind.offsets else self.zeros.float()

    @property
    def stored_scales(self) -> Tensor:
        """The scales for a file. Where a device has no 8-bit floats, such scales are held wider until then."""
        dtype = self.scheme.kind.scale_dtype or self.scales.dtype
        return self.scales if dtype == self.scales.dtype or dtype.itemsize > 1 else self.scales.cpu().to(dtype)

    @property
    def offsets(self) -> Tensor:
        """What is subtracted from each group's weights, in float32. Only a grid with offsets has any but 0."""
        if self.zeros is None or not self.scheme.kind.offsets:
            return torch.zeros_like(self.sizes)
        return _times(self.zeros, self.super_zeros)

    @property
    def super_steps(self) -> tuple[Tensor, Tensor]:
        """What each group's scale and its offset count, in float32: its super-block's float16s, or else 1."""
        ones = torch.ones_like(self.scales, dtype=torch.float32)
        return _times(ones, self.super_scales), _times(ones, self.super_zeros)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Those that it has, by name. Each has a row for each output."""
        return {name: tensor for name in TENSORS if (tensor := getattr(self, name)) is not None}

    def mapped(self, change: Callable[..., Tensor], *others: "QParams") -> "QParams":
        """Each tensor, changed. `change` is also given its like in any `others`."""
        changed: dict[str, Any] = {
            name: change(*(_indexable(each.tensors[name]) for each in (self, *others))).to(tensor.dtype, copy=True)
            for name, tensor in self.tensors.items()
        }
        return replace(self, **changed)

    def resized(self, sizes: Tensor, zero_codes: Tensor | None = None) -> "QParams":
        """With the scales nearest to `sizes` that can be stored. Offsets move to the nearest that can, too."""
        return self.scheme.kind.resized(self, sizes, zero_codes)

    def with_unit(self, unit: float) -> "QParams":
        """The nearest scales with this unit. Layers that a runtime joins into one matrix have to share theirs."""
        return replace(self, unit=unit).resized(self.sizes)

    def grouped(self, W: Tensor) -> Tensor:
        """(outputs, inputs) seen as (outputs, groups, group_size)."""
        return W.reshape(*self.scales.shape, -1)

    def nearest_steps(self, W: Tensor, importance: Tensor | None = None) -> Tensor:
        """The level nearest to each weight, grouped, in units of the scale.

        importance: (inputs,) or as W. A lattice rounds several weights at once, and favours the important among them.
        """
        importance = None if importance is None else self.grouped(importance.expand_as(W))
        return self.levels.snap_(self.grouped(W) / self.sizes[..., None], self.zero_codes[..., None], importance)

    def errors(self, W: Tensor, importance: Tensor | None = None) -> Tensor:
        """What rounding to nearest adds to each weight, grouped."""
        return self.nearest_steps(W, importance).mul_(self.sizes[..., None]).sub_(self.grouped(W))

    def weight(self, steps: Tensor) -> "QuantizedWeight":
        """The codes of levels that are given in units of the scale, with these parameters."""
        codes = self.levels.codes(self.grouped(steps), self.zero_codes[..., None])
        return QuantizedWeight(codes.flatten(1), self)

    def round(self, W: Tensor, importance: Tensor | None = None) -> "QuantizedWeight":
        """Each weight at its nearest level."""
        return self.weight(self.nearest_steps(W, importance))


@dataclass(frozen=True)
class QuantizedWeight:
    """What solvers return, and what kernels and formats take.

    codes: (outputs, inputs / the grid's dim) of uint8, or of int32 where a code has more than 8 bits.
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

    @property
    def shape(self) -> tuple[int, int]:
        """(outputs, inputs)"""
        return len(self.codes), self.codes.shape[1] * self.qparams.scheme.kind.dim

    def in_place(self, columns: Tensor) -> Tensor:
        """Whatever runs along the columns of `codes`, in the inputs' order."""
        return columns if self.order is None else columns[..., self.order.argsort()]

    def steps(self) -> Tensor:
        """Each weight's level, grouped, in units of the scale."""
        return self.qparams.levels.values(self.qparams.grouped(self.codes), self.qparams.zero_codes[..., None])

    def dequantize(self) -> Tensor:
        """Ŵ in float32: (outputs, inputs)."""
        qparams = self.qparams
        if qparams.scheme.kind.offsets:  # as llama.cpp does it, since a zero point is a rounded quotient
            grouped = (qparams.grouped(self.codes) * qparams.sizes[..., None]).sub_(qparams.offsets[..., None])
            return self.in_place(grouped.flatten(1))
        return self.in_place(self.steps().mul_(qparams.sizes[..., None]).flatten(1))

    def rows(self, index: Tensor | slice) -> "QuantizedWeight":
        """Some of its outputs, with their scales."""
        return replace(self, codes=self.codes[index], qparams=self.qparams.mapped(lambda tensor: tensor[index]))

    def split(self, rows: list[int]) -> list["QuantizedWeight"]:
        """Part layers that were stacked to be solved as one matrix."""
        return [self.rows(slice(start, end)) for start, end in pairwise([0, *accumulate(rows)])]

    @staticmethod
    def stacked(parts: Sequence["QuantizedWeight"], axis: int = 0) -> "QuantizedWeight":
        """One above another, or side by side. The parts must have one scheme and one unit."""
        first, *others = (part.qparams for part in parts)
        qparams = first.mapped(lambda *tensors: torch.cat(tensors, axis), *others)
        return QuantizedWeight(torch.cat([part.codes for part in parts], axis), qparams)


def _indexable(tensor: Tensor) -> Tensor:
    """torch cannot index or join every 8-bit float."""
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor


def _times(numbers: Tensor, steps: Tensor | None) -> Tensor:
    if steps is None:
        return numbers.float()
    return numbers.float() * steps.float().repeat_interleave(numbers.shape[1] // steps.shape[1], 1)


def storable(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Round scales to what a checkpoint will hold, before any code is chosen, and keep them off zero."""
    limits = torch.finfo(dtype)
    least = {torch.float16: LEAST_HALF, torch.float8_e4m3fn: 2.0**-9}.get(dtype, max(limits.tiny, 2.0**-126))
    # Any scale holds a group of zeros; this one is exact in every dtype.
    sizes = torch.where(scales == 0, 2.0**-9, scales.abs()).clamp(least, limits.max)
    if dtype in (torch.float32, torch.bfloat16):
        # Some formats hold only float16 scales. Wherever it has a few bits left, choose values that it holds exactly.
        sizes = sizes.to(dtype).float()
        # Its smallest have so few that they are rounded up, or the largest weights would be clipped.
        halves = torch.where(sizes < 2.0**-14, (sizes * 2.0**24).ceil() * 2.0**-24, sizes.half().float())
        sizes = torch.where((sizes >= 2.0**-20) & (sizes <= LARGEST_HALF), halves, sizes)
    signed = dtype.itemsize > 1  # the block formats' scales have no sign
    return cast(torch.where(scales < 0, -sizes, sizes) if signed else sizes, dtype)


def group_range(W: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """Each group's least and greatest weight, stretched to include 0 so that 0 is always a level."""
    groups = W.reshape(W.shape[0], scheme.groups(W.shape[1]), -1)
    return groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)


def signed_scales(low: Tensor, high: Tensor, bits: int) -> Tensor:
    """Symmetric integers have one more level below zero than above. A signed scale gives it to the largest weight."""
    return torch.where(high > -low, high, low) / -(2 ** (bits - 1))


def group_reach(W: Tensor, scheme: Scheme) -> Tensor:
    """Each group's largest magnitude."""
    low, high = group_range(W, scheme)
    return torch.maximum(-low, high)


def min_max_qparams(W: Tensor, scheme: Scheme, dtype: torch.dtype) -> QParams:
    """Rounding each weight to its nearest level on these is the method "rtn"."""
    return scheme.kind.min_max(W, scheme, dtype)
