"""How one layer's weights are stored: a grid, and what that leaves to the recipe."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from qworkbench.core.record import stored
from qworkbench.grids.common.registry import GRIDS

if TYPE_CHECKING:
    from qworkbench.grids.common.grid import Grid


@stored("Scheme")
@dataclass(frozen=True)
class Scheme:
    """A `group_size` of None means one scale for each output channel.

    An asymmetric grid's zero points are whole codes, unless `float_zeros` makes them as wide as its scales.
    Groups are runs of neighbours, unless they are `scattered`, as in other tools' checkpoints with `desc_act`.
    """

    bits: int
    group_size: int | None
    symmetric: bool
    grid: str = "int"
    float_zeros: bool = False
    scattered: bool = False

    @classmethod
    def of_grid(cls, grid: str) -> "Scheme":
        """For a grid that fixes everything."""
        kind = GRIDS[grid]
        return cls(kind.bits or 4, kind.group_size, not kind.offsets, grid)

    @property
    def kind(self) -> "Grid":
        """The `Grid` that `grid` names."""
        return GRIDS[self.grid]

    @property
    def code_bits(self) -> int:
        """The bits of one code, which may stand for several weights."""
        return self.kind.code_bits(self.bits)

    def describe(self) -> str:
        """In words, such as "4 bits in groups of 128"."""
        grid = f"{self.bits} bits" if self.kind.plain else self.grid.upper()
        groups = f"in groups of {self.group_size}" if self.group_size else "per channel"
        return f"{grid} {groups}{'' if self.symmetric else ', asymmetric'}"

    def groups(self, inputs: int) -> int:
        """How many groups a row of so many weights has."""
        return inputs // (self.group_size or inputs)

    def stored_bits(self, outputs: int, inputs: int, dtype_bits: int) -> int:
        """The size of a layer, with its scales and zero points."""
        kind = self.kind
        per_group = scale = kind.scale_bits or dtype_bits
        if not self.symmetric:
            per_group += scale if self.float_zeros or kind.offsets else self.bits
        steps = inputs * (32 if kind.offsets else 16) // kind.super_block if kind.super_block else 0
        return outputs * (inputs // kind.dim * self.code_bits + self.groups(inputs) * per_group + steps)
