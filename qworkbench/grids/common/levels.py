"""The levels that a weight may take, in units of its group's scale.

Solvers only ever ask for the nearest level, so they work on every grid.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

DISTANCES_AT_ONCE = 2**22


@dataclass(frozen=True)
class Integers:
    """code − zero, for each code from `least` to `top`."""

    top: int
    least: int = 0

    def snap_(self, x: Tensor, zero: Tensor, importance: Tensor | None = None) -> Tensor:
        """Move each x to its nearest level, in place. Only a lattice has a use for each one's `importance`."""
        return x.add_(zero).round_().clamp_(self.least, self.top).sub_(zero)

    def codes(self, levels: Tensor, zero: Tensor) -> Tensor:
        return (levels + zero).round_().clamp_(0, self.top).to(torch.uint8)

    def values(self, codes: Tensor, zero: Tensor) -> Tensor:
        return codes.float().sub_(zero)

    def listed(self, zero: Tensor) -> Tensor:
        """Every level, for one zero point."""
        return torch.arange(self.least, self.top + 1, device=zero.device) - zero

    def bounds(self, zero: Tensor) -> tuple[Tensor, Tensor]:
        return self.least - zero, self.top - zero

    def spacing(self, x: Tensor) -> Tensor | float:
        return 1.0


@dataclass(frozen=True)
class Table:
    """Any rising list of levels. A code is a place in it. There are no zero points, so `zero` is not used."""

    levels: Tensor

    @property
    def top(self) -> int:
        return len(self.levels) - 1

    def snap_(self, x: Tensor, zero: Tensor, importance: Tensor | None = None) -> Tensor:
        return x.copy_(self.values(self.codes(x, zero), zero))

    def codes(self, levels: Tensor, zero: Tensor) -> Tensor:
        midpoints = (self.levels[1:] + self.levels[:-1]) / 2
        return torch.bucketize(levels.contiguous(), midpoints).to(torch.uint8)

    def values(self, codes: Tensor, zero: Tensor) -> Tensor:
        return self.levels[codes.int()]

    def listed(self, zero: Tensor) -> Tensor:
        return self.levels

    def bounds(self, zero: Tensor) -> tuple[Tensor, Tensor]:
        return self.levels[0], self.levels[-1]

    def spacing(self, x: Tensor) -> Tensor | float:
        """The distance between the two levels that each x lies between."""
        return self.levels.diff()[torch.bucketize(x.contiguous(), self.levels[1:-1])]


@dataclass(frozen=True)
class ByteTable(Table):
    """Levels that are whole numbers from −128 to 127. Their midpoints are multiples of ½, so no search is needed."""

    @cached_property
    def _by_halves(self) -> Tensor:
        x = torch.arange(-127.75, 128, 0.5, dtype=torch.float32, device=self.levels.device)
        return self.values(self.codes(x, x), x)

    def snap_(self, x: Tensor, zero: Tensor, importance: Tensor | None = None) -> Tensor:
        halves = x.mul_(2).add_(256).clamp_(0, 511).int()
        return x.copy_(self._by_halves.index_select(0, halves.flatten()).view_as(x))


@dataclass(frozen=True)
class Codebook(Table):
    """One code for each run of neighbours along the last axis. vectors: (codes, dim). `levels` are their entries."""

    vectors: Tensor

    @property
    def top(self) -> int:
        return len(self.vectors) - 1

    def codes(self, levels: Tensor, zero: Tensor, metric: Tensor | None = None) -> Tensor:
        """For each x, the vector v with the least (x − v) M (x − v)ᵀ. The `metric` M is by default the identity."""
        pulled = self.vectors if metric is None else self.vectors @ metric
        halves = (pulled * self.vectors).sum(1) / 2
        parts = levels.reshape(-1, pulled.shape[1]).split(max(1, DISTANCES_AT_ONCE // len(pulled)))
        found = torch.cat([torch.addmm(halves, x, pulled.T, alpha=-1).argmin(1) for x in parts])
        return found.view(*levels.shape[:-1], -1).to(torch.uint8 if self.top < 256 else torch.int32)

    def values(self, codes: Tensor, zero: Tensor) -> Tensor:
        return self.vectors[codes.int()].flatten(-2)


Levels = Integers | Table


def mirrored(sizes: Tensor) -> Tensor:
    """A table, from its levels of 0 and above."""
    return torch.cat([-sizes[1:].flip(0), sizes])
