"""From a tile's words to its levels, as 16-bit integers: two neighbours at a time, for each of its 16 outputs.

A table of up to 16 levels fits in a register, where a shuffle can read it. A lattice comes down to such a table. Each
of its weights is one of at most 8 sizes and a sign, so 8 weights are first made into a word of ordinary 4-bit codes.
"""

from collections.abc import Callable
from functools import cache, reduce

import torch
from llvmlite.ir import VectorType

from qworkbench.grids import Grid
from qworkbench.grids.common.lattice import Lattice
from qworkbench.hardware.jit import I8, I16, I32, I64, Function, Value, filled
from qworkbench.kernels.tiles import CPU, TILE

LINE = 64  # bytes in a cache line, and in a tile's word
# A table's levels become integers up to this: a run's sum then fits 32 bits, and 4-bit floats stay exact.
LARGEST_LEVEL = 2040

WORDS, PAIRS = VectorType(I32, TILE), VectorType(I16, 2 * TILE)
HALF, BYTES = VectorType(I16, TILE), VectorType(I8, 2 * TILE)


@cache
def whole_levels(grid: Grid) -> tuple[list[int], float]:
    """A table's 16 levels as integers, and what 1 of those stands for. A lattice's are its sizes, with each sign."""
    levels = grid.levels(4, CPU).listed(torch.zeros((), device=CPU))
    if grid.dim > 1:
        sizes = torch.nn.functional.pad(levels[levels > 0], (0, 8 - len(levels) // 2))
        levels = torch.cat([sizes, -sizes])
    largest = float(levels.abs().max())
    exact = (unit for unit in (1, 1 / 2, 1 / 4, 1 / 8) if largest < 128 * unit and not (levels % unit).any())
    unit = next(exact, largest / LARGEST_LEVEL)
    return (levels / unit).round().int().tolist() + [0] * (16 - len(levels)), unit


def level_reader(f: Function, grid: Grid, bits: int, row: Value, column: Value) -> Callable[[int], Value]:
    """From the number of a pair, counted from `column`, to its levels. The tile's first word is at `row`."""
    levels = grid.levels(bits, CPU)
    if isinstance(levels, Lattice):
        word_at, bits = _lattice_reader(f, levels, row, column), 4
    else:
        words = f.along(row, f.udiv(column, I64(32)), bits * LINE)
        word_at = lambda word: f.read(PAIRS, words, word * LINE)  # noqa: E731

    if not grid.integer:
        return _table_reader(f, whole_levels(grid)[0], word_at)

    def read(pair: int) -> Value:
        word, shift = divmod(pair * bits, 16)
        codes = f.lshr(word_at(word), _halves(shift))
        if shift + bits > 16:  # they spill into the next word
            codes = f.or_(codes, f.shl(word_at(word + 1), _halves(16 - shift)))
        return f.and_(codes, _halves(2**bits - 1))

    return read


def _lattice_reader(f: Function, lattice: Lattice, row: Value, column: Value) -> Callable[[int], Value]:
    """From the number of a run of 8 weights, to their word of 4-bit codes."""
    bits, width, per_word = lattice.top.bit_length(), lattice.vectors.shape[1], 8 // lattice.dim
    digits = lattice.vectors.unique(return_inverse=True)[1].tolist()
    points = f.table([sum(digit << i // 2 * 4 + i % 2 * 16 for i, digit in enumerate(point)) for point in digits])

    def field(code: Value, start: int, length: int) -> Value:
        return f.and_(f.lshr(code, _words(start)), _words(2**length - 1))

    def code_at(index: int) -> Value:
        """It may lie across two words. The bits above it are those of the next code."""
        first = f.mul(f.add(f.udiv(column, I64(lattice.dim)), I64(index)), I64(bits))
        low, high = (
            f.read(WORDS, f.along(row, f.udiv(f.add(first, I64(bit)), I64(32)), LINE)) for bit in (0, bits - 1)
        )
        return f.builtin(f"fshr.v{TILE}i32", WORDS, high, low, f.splat(f.trunc(first, I32), TILE))

    @cache
    def word_at(word: int) -> Value:
        codes, size = [code_at(word * per_word + i) for i in range(per_word)], lattice.index_bits
        indices = [field(code, part * size, size) for code in codes for part in range(lattice.parts)]
        signs = [field(code, lattice.parts * size, lattice.dim - lattice.even) for code in codes]
        sizes = (f.shl(f.gather(I32, points, index, 4), _words(2 * width * i)) for i, index in enumerate(indices))
        minus = reduce(f.or_, (f.shl(own, _words(lattice.dim * i)) for i, own in enumerate(signs)))
        for shift, kept in ((15, 0x00550055), (4, 0x05050505), (2, 0x11111111)):  # spread them, one to each nibble
            minus = f.and_(f.or_(minus, f.shl(minus, _words(shift))), _words(kept))
        if lattice.even:  # the product's last nibble is the sum of all the nibbles
            minus = f.or_(minus, f.and_(f.mul(minus, _words(0x11111111)), _words(1 << 28)))
        return f.bitcast(reduce(f.or_, sizes, f.shl(minus, _words(3))), PAIRS)

    return word_at


def _table_reader(f: Function, levels: list[int], word_at: Callable[[int], Value]) -> Callable[[int], Value]:
    """From the number of a pair of 4-bit codes, to their levels."""

    def codes_at(pair: int) -> Value:
        """Other codes lie in the bits above them."""
        return f.lshr(word_at(pair // 4), _halves(pair % 4 * 4))

    def by_permuting(pair: int) -> Value:
        """The instruction reads five bits of a code, so the table is there twice."""
        return f.builtin("x86.avx512.permvar.hi.512", PAIRS, PAIRS(levels * 2), codes_at(pair))

    def by_halving(pair: int) -> Value:
        """Each bit of a code chooses one half of the levels that are left."""
        left, codes = [*map(_halves, levels)], codes_at(pair)
        for bit in range(4):
            is_set = f.icmp_signed("!=", f.and_(codes, _halves(1 << bit)), _halves(0))
            left = [f.select(is_set, odd, even) for even, odd in zip(left[::2], left[1::2], strict=True)]
        return left[0]

    def on_bytes(instruction: str, constant: list[int], halves: Value, result: VectorType) -> Value:
        """AVX2 takes 32 bytes at a time."""
        parts = (f.bitcast(f.pick(halves, range(start, start + TILE)), BYTES) for start in (0, TILE))
        found = (f.bitcast(f.builtin(f"x86.avx2.{instruction}", result, BYTES(constant), own), HALF) for own in parts)
        return f.shuffle_vector(*found, VectorType(I32, 2 * TILE)(list(range(2 * TILE))))

    @cache
    def shuffled(pair: int, shift: int) -> Value:
        """A byte of each level: of this pair's in the low bytes, and of those two pairs on in the high ones."""
        table = [level >> shift & 255 for level in levels] * 2
        return on_bytes("pshuf.b", table, f.and_(codes_at(pair), _halves(0x0F0F)), BYTES)

    def by_shuffling(pair: int) -> Value:
        high, first = pair & 2, pair & ~2
        if max(map(abs, levels)) < 128:  # times 1 and 0 is the shortest way to widen a low byte with its sign
            both = shuffled(first, 0)
            return f.ashr(both, _halves(8)) if high else on_bytes("pmadd.ub.sw", [1, 0] * TILE, both, HALF)
        if high:
            return f.or_(f.lshr(shuffled(first, 0), _halves(8)), f.and_(shuffled(first, 8), _halves(-256)))
        return f.or_(f.and_(shuffled(first, 0), _halves(255)), f.shl(shuffled(first, 8), _halves(8)))

    features = f.processor.features
    return by_permuting if "avx512bw" in features else by_shuffling if "avx2" in features else by_halving


def _halves(value: int) -> Value:
    return filled(I16, value, 2 * TILE)


def _words(value: int) -> Value:
    return filled(I32, value, TILE)
