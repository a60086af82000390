"""What a grid provides. A weight is its group's scale times one of the grid's levels.

A grid holds no state. What it fits to a layer is that layer's `QParams`.
"""

from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from qworkbench.grids.common.levels import Codebook, Integers, Levels, Table
from qworkbench.grids.common.qparams import QParams, QuantizedWeight, group_reach, storable
from qworkbench.grids.common.scheme import Scheme


class Grid:
    """Subclass it under `@GRIDS.add`. A `name`, a `summary`, `bits` and a `table` are enough."""

    name: str
    summary: str
    bits: int | None = None  # for each weight, without the scales
    group_size: int | None = None  # None leaves it to the recipe
    # Rising levels; or (codes, dim), where one code stands for `dim` neighbours. None is for evenly spaced integers.
    table: Tensor | None = None
    plain = False  # integers of any width, with or without zero points: what most formats hold
    span: tuple[float, float] | None = None  # see `search_span`

    scale_dtype: torch.dtype | None = None  # None is the model's own
    has_unit = False  # a whole layer has one more factor on its scales
    offsets = False  # an offset is subtracted from each group of integers, so the grid is asymmetric
    super_block: int | None = None  # scales and offsets are small integers, and so many weights share their steps
    fitted_in_turn = False  # it is a `GgufGrid`, whose scales the default solver fits as it reaches each group

    gguf: tuple[int, int] | None = None  # GGUF's number for it as a tensor's type, and as a whole file's
    fallback: str | None = None  # the grid for layers whose inputs its `block` does not divide

    @property
    def integer(self) -> bool:
        """Whether its levels are evenly spaced integers."""
        return self.table is None

    @property
    def dim(self) -> int:
        """How many weights one code stands for."""
        return 1 if self.table is None else self.table[0].numel()

    @property
    def block(self) -> int:
        """A layer's inputs have to be a multiple of this."""
        return self.super_block or self.group_size or 1

    @property
    def solved_together(self) -> int:
        """How many neighbours the default solver takes as one group, whatever its order."""
        return (self.group_size or 1) if self.fitted_in_turn else 1

    @property
    def scale_bits(self) -> int | None:
        """The bits of one stored scale. None if it is in the model's dtype."""
        return 8 * self.scale_dtype.itemsize if self.scale_dtype else None

    def code_bits(self, bits: int) -> int:
        """The bits of one code. That is `bits`, unless a code stands for several weights."""
        return bits if self.dim == 1 or self.table is None else (len(self.table) - 1).bit_length()

    def levels(self, bits: int, device: torch.device) -> Levels:
        """Its levels at this width, in units of the scale."""
        return Integers(2**bits - 1) if self.table is None else _levels_on(self.table, device)

    def search_span(self, bits: int) -> tuple[float, float]:
        """The widest and the narrowest multiple of a scale to try. The fewer the levels, the more it pays to clip."""
        return self.span or (1.1, {2: 0.4, 3: 0.55}.get(bits, 0.7))

    def min_max(self, W: Tensor, scheme: Scheme, dtype: torch.dtype) -> QParams:
        """The textbook fit: just wide enough to reach every weight of the group. `dtype` is the model's."""
        _, highest = self.levels(scheme.bits, W.device).bounds(W.new_tensor(2 ** (scheme.bits - 1)))
        return QParams(scheme, storable(group_reach(W, scheme) / highest, self.scale_dtype or dtype))

    def full_range(self, W: Tensor, scheme: Scheme, dtype: torch.dtype) -> QParams:
        """Where a search starts: min-max, unless that leaves a level unused."""
        return self.min_max(W, scheme, dtype)

    def resized(self, qparams: QParams, sizes: Tensor, zero_codes: Tensor | None) -> QParams:
        """With the scales nearest to `sizes` that can be stored, and with any new zero points."""
        zeros = qparams.zeros if zero_codes is None else zero_codes
        scales = storable(sizes / qparams.unit, self.scale_dtype or qparams.scales.dtype)
        return replace(qparams, scales=scales, zeros=zeros)

    def to_blocks(self, codes: Tensor, qparams: QParams) -> list[Tensor]:
        """For GGUF. Each row that it is given is one block. It returns the block's fields, in order."""
        raise NotImplementedError

    def from_blocks(self, blocks: Tensor, scheme: Scheme) -> QuantizedWeight:
        """The reverse. blocks: (blocks, bytes)."""
        raise NotImplementedError


@cache
@torch.inference_mode(False)  # tuning takes gradients through the levels' bounds
def _levels_on(table: Tensor, device: torch.device) -> Table:
    table = table.to(device, torch.float32, copy=True)
    return Table(table) if table.dim() == 1 else Codebook(table.unique(), table)
