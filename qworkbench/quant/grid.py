"""A grid is the set of values that each weight may take: scale × (code − zero), for a code of b bits.

Each run of `group_size` weights in a row has its own scale. Rounding every weight to the nearest level
of the min-max grid is the method "rtn".
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qworkbench.recipe import Scheme


@dataclass(frozen=True)
class Grid:
    """scales: (outputs, groups), in the dtype in which they are stored. They may be negative.

    zeros: (outputs, groups) of uint8, the code that stands for 0. A symmetric grid has none, and uses
    the middle code.
    """

    scheme: Scheme
    scales: Tensor
    zeros: Tensor | None = None

    @property
    def top_code(self) -> int:
        return 2**self.scheme.bits - 1

    def zero_codes(self) -> Tensor:
        if self.zeros is None:
            return torch.full_like(self.scales, 2 ** (self.scheme.bits - 1), dtype=torch.float32)
        return self.zeros.float()

    def grouped(self, W: Tensor) -> Tensor:
        """(outputs, inputs) seen as (outputs, groups, group_size)."""
        return W.reshape(*self.scales.shape, -1)

    def nearest_steps(self, W: Tensor) -> Tensor:
        """code − zero of the level nearest to each weight, grouped."""
        zeros = self.zero_codes()[..., None]
        return (self.grouped(W) / self.scales.float()[..., None]).round_().clamp_(-zeros, self.top_code - zeros)

    def round(self, W: Tensor) -> "QuantizedWeight":
        codes = self.nearest_steps(W) + self.zero_codes()[..., None]
        return QuantizedWeight(codes.flatten(1).to(torch.uint8), self)


@dataclass(frozen=True)
class QuantizedWeight:
    """What solvers return, and what kernels and formats take. codes: (outputs, inputs) of uint8."""

    codes: Tensor
    grid: Grid

    def steps(self) -> Tensor:
        """code − zero, grouped."""
        return self.grid.grouped(self.codes).float().sub_(self.grid.zero_codes()[..., None])

    def dequantize(self) -> Tensor:
        return self.steps().mul_(self.grid.scales.float()[..., None]).flatten(1)

    def split(self, rows: list[int]) -> list["QuantizedWeight"]:
        """Part layers that were stacked to be solved as one matrix."""
        grid = self.grid
        zeros = [None] * len(rows) if grid.zeros is None else [z.clone() for z in grid.zeros.split(rows)]
        return [
            QuantizedWeight(codes, replace(grid, scales=scales.clone(), zeros=zero))
            for codes, scales, zero in zip(self.codes.split(rows), grid.scales.split(rows), zeros, strict=True)
        ]


def storable(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Round scales to what a checkpoint will hold, before any code is chosen, and keep them off zero."""
    limits = torch.finfo(dtype)
    least = 2.0**-24 if dtype == torch.float16 else limits.tiny
    sizes = scales.abs().clamp(least, limits.max)
    if dtype == torch.float32:
        # Some formats hold only float16 scales. Within its range, choose values that it holds exactly.
        half = torch.finfo(torch.float16)
        sizes = torch.where((sizes >= half.tiny) & (sizes <= half.max), sizes.half().float(), sizes)
    # Any scale holds a group of zeros; this one is exact in every dtype.
    sizes = torch.where(scales == 0, 2.0**-14, sizes)
    return torch.where(scales < 0, -sizes, sizes).to(dtype)


def group_range(W: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """Each group's least and greatest weight, stretched to include 0 so that 0 is always a level."""
    groups = W.reshape(W.shape[0], scheme.groups(W.shape[1]), -1)
    return groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)


def min_max_grid(W: Tensor, scheme: Scheme, dtype: torch.dtype) -> Grid:
    """The grid of the GPTQ paper: just wide enough to reach every weight of the group."""
    low, high = group_range(W, scheme)
    top_code = 2**scheme.bits - 1
    if scheme.symmetric:
        return Grid(scheme, storable(2 * torch.maximum(-low, high) / top_code, dtype))
    scales = storable((high - low) / top_code, dtype)
    return Grid(scheme, scales, (-low / scales.float()).round().clamp(0, top_code).to(torch.uint8))
