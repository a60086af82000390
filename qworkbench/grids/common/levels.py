"""The levels that a weight may take, in units of its group's scale.

Solvers only ever ask for the nearest level, so they work on every kind of grid without a branch.
"""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from qworkbench.grids.common.scheme import GRIDS


@dataclass(frozen=True)
class Integers:
    """code − zero, for each code from 0 to `top`."""

    top: int

    def snap_(self, x: Tensor, zero: Tensor) -> Tensor:
        """Move each x to its nearest level, in place."""
        return x.add_(zero).round_().clamp_(0, self.top).sub_(zero)

    def codes(self, levels: Tensor, zero: Tensor) -> Tensor:
        return (levels + zero).round_().clamp_(0, self.top).to(torch.uint8)

    def values(self, codes: Tensor, zero: Tensor) -> Tensor:
        return codes.float().sub_(zero)

    def bounds(self, zero: Tensor) -> tuple[Tensor, Tensor]:
        return -zero, self.top - zero

    def spacing(self, x: Tensor) -> Tensor | float:
        return 1.0


@dataclass(frozen=True)
class Table:
    """Any rising list of levels. A code is a place in it. There are no zero points, so `zero` is not used."""

    levels: Tensor

    @property
    def top(self) -> int:
        return len(self.levels) - 1

    def snap_(self, x: Tensor, zero: Tensor) -> Tensor:
        return x.copy_(self.values(self.codes(x, zero), zero))

    def codes(self, levels: Tensor, zero: Tensor) -> Tensor:
        midpoints = (self.levels[1:] + self.levels[:-1]) / 2
        return torch.bucketize(levels.contiguous(), midpoints).to(torch.uint8)

    def values(self, codes: Tensor, zero: Tensor) -> Tensor:
        return self.levels[codes.int()]

    def bounds(self, zero: Tensor) -> tuple[Tensor, Tensor]:
        return self.levels[0], self.levels[-1]

    def spacing(self, x: Tensor) -> Tensor | float:
        """The distance between the two levels that each x lies between."""
        return self.levels.diff()[torch.bucketize(x.contiguous(), self.levels[1:-1])]


def _mirrored(sizes: Tensor) -> Tensor:
    return torch.cat([-sizes[1:].flip(0), sizes])


def _normal_float() -> Tensor:
    """NF4 (Dettmers et al., QLoRA): evenly spaced quantiles of a normal, 7 below zero and 8 above."""
    outermost = 1 - (1 / 30 + 1 / 32) / 2
    below, above = (torch.special.ndtri(torch.linspace(0.5, outermost, n, dtype=torch.float64)) for n in (8, 9))
    return (torch.cat([-below[1:].flip(0), above]) / above[-1]).float()


_E2M1 = _mirrored(torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float32))
_E4M3 = _mirrored(torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float())
_E5M2 = _mirrored(torch.arange(124, dtype=torch.uint8).view(torch.float8_e5m2).float())
TABLES = {"nf4": _normal_float(), "fp8": _E4M3, "fp8_e5m2": _E5M2, "fp4": _E2M1, "mxfp4": _E2M1, "nvfp4": _E2M1}


@cache
def levels_of(grid: str, bits: int, device: torch.device) -> Integers | Table:
    return Integers(2**bits - 1) if GRIDS[grid].integer else Table(TABLES[grid].to(device))
