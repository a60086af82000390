"""How one layer's weights are stored."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Grid:
    """What a kind of grid fixes. None leaves it to the recipe; scales then take the model's own dtype.

    integer: whether its levels are evenly spaced, and not a table's.
    offsets: whether each group has an offset as well, as wide as its scale. Such a grid is asymmetric.
    super_block: where scales and offsets are themselves integers, how many weights share their float16 steps.
    """

    summary: str
    bits: int | None = None
    group_size: int | None = None
    scale_bits: int | None = None
    integer: bool = False
    offsets: bool = False
    super_block: int | None = None


GRIDS = {
    "int": Grid("Evenly spaced integers", integer=True),
    "nf4": Grid("16 levels, spaced as the quantiles of a normal distribution", bits=4),
    "fp8": Grid("8-bit floats (E4M3)", bits=8),
    "fp8_e5m2": Grid("8-bit floats with more range and less precision (E5M2)", bits=8),
    "fp4": Grid("4-bit floats (E2M1), with an ordinary scale", bits=4),
    "mxfp4": Grid("4-bit floats, with a power of two as the scale", bits=4, group_size=32, scale_bits=8),
    "nvfp4": Grid("4-bit floats, with an 8-bit float as the scale", bits=4, group_size=16, scale_bits=8),
    "q4_0": Grid("GGUF's 4-bit integers", 4, 32, 16, integer=True),
    "q4_1": Grid("GGUF's 4-bit integers with an offset", 4, 32, 16, integer=True, offsets=True),
    "q5_0": Grid("GGUF's 5-bit integers", 5, 32, 16, integer=True),
    "q8_0": Grid("GGUF's 8-bit integers", 8, 32, 16, integer=True),
    "q4_k": Grid("GGUF's 4-bit integers with 6-bit scales and offsets", 4, 32, 6, True, True, super_block=256),
    "q6_k": Grid("GGUF's 6-bit integers with 8-bit scales", 6, 16, 8, integer=True, super_block=256),
}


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
    def kind(self) -> Grid:
        return GRIDS[self.grid]

    def describe(self) -> str:
        grid = f"{self.bits} bits" if self.grid == "int" else self.grid.upper()
        groups = f"in groups of {self.group_size}" if self.group_size else "per channel"
        return f"{grid} {groups}{'' if self.symmetric else ', asymmetric'}"

    def groups(self, inputs: int) -> int:
        return inputs // (self.group_size or inputs)

    def stored_bits(self, outputs: int, inputs: int, dtype_bits: int) -> int:
        """The size of a layer, with its scales and zero points."""
        kind = self.kind
        per_group = scale = kind.scale_bits or dtype_bits
        if not self.symmetric:
            per_group += scale if self.float_zeros or kind.offsets else self.bits
        steps = inputs * (32 if kind.offsets else 16) // kind.super_block if kind.super_block else 0
        return outputs * (inputs * self.bits + self.groups(inputs) * per_group + steps)
