"""The inner loops of y = x Wᵀ, written out for each kind of weight.

For a packed weight, each block of x is first rounded to 16-bit integers q with a step of its own. A block's
share of an output is then

    scale × step × (Σ code × q − zero × Σ q),

where the first sum is taken in integers, two terms to a lane: one instruction with VNNI, and two with AVX2.
Sixteen bits leave an error of 1 in 65,000 of the block's largest input. Eight, which is usual, would show in the KL.

Every kernel is called as kernel(matrix, x, x's stride, rows, y, y's stride, first, last), for the outputs from `first`
to `last`. Strides are in bytes. y is float32, with room for whole tiles. So is x, except that a packed kernel takes
what the rounding kernel wrote: each block of all the rows side by side, and a stride from one block to the next.
A row's result has the same bits however many rows a kernel is made for.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, reduce

import numpy as np
import torch
from llvmlite.ir import VectorType

from qworkbench.grids import Grid
from qworkbench.grids.common.qparams import TENSORS
from qworkbench.hardware.jit import F16, F32, I8, I16, I32, I64, Compiled, Function, Processor, Value, filled
from qworkbench.kernels.cpu.levels import LINE, PAIRS, level_reader, whole_levels
from qworkbench.kernels.tiles import RUN, TILE, Layout, in_nibbles

# What a kernel is told of its matrix. Those up to `bias` are addresses, or 0 for none.
MATRIX = np.dtype(
    [(name, np.int64) for name in ("weights", *TENSORS, "bias", "outputs", "inputs")] + [("unit", np.float32)],
    align=True,
)
OFFSETS = {name: field[1] for name, field in (MATRIX.fields or {}).items()}
AHEAD = 4096  # how far ahead weights are asked for. The processor's own guessing stops at each page's end
LARGEST_INPUT = 32767

FLOATS, SUMS = VectorType(F32, TILE), VectorType(I32, TILE)


@dataclass(frozen=True)
class Packed:
    """What a packed kernel is specialised for. Layers of any size share it."""

    bits: int
    group: int
    grid: Grid
    has_zeros: bool
    held: torch.dtype

    @classmethod
    def of(cls, layout: Layout) -> "Packed":
        return cls(layout.scheme.bits, layout.group, layout.scheme.kind, not layout.scheme.symmetric, layout.held)

    @property
    def block(self) -> int:
        """How many inputs share a step. A block lies within one group."""
        return math.gcd(self.group, 2 * RUN if self.grid.integer else RUN)


def can_read(layout: Layout, processor: Processor) -> bool:
    grid = layout.scheme.kind
    return (
        layout.is_regular
        and (grid.integer or grid.dim > 1 or layout.scheme.bits == 4)
        and (processor.reads_float16 or all(layout.held_as(name) != torch.float16 for name, _ in layout.stored))
    )


def block_bytes(block: int) -> int:
    """Rounded, each block of each row has its q, then its step, and then step × Σ q."""
    return 2 * block + 8


@cache
def rounding_kernel(size: int, processor: Processor) -> Compiled:
    """It has no use for a matrix. It rounds x's columns from `first` to `last` into y, in blocks of this size."""
    f = Function(8, processor)
    _, source, x_stride, rows, y, y_stride, first, last = f.arguments
    floats, integers = VectorType(F32, size), VectorType(I32, size)
    with f.loop(I64(0), rows) as row, f.loop(first, last, size) as column:
        x = f.read(floats, f.along(f.along(source, row, x_stride), column, 4))
        # As integers, sizes keep their order, and NaN is the largest. So a NaN spreads as it should.
        sizes = f.and_(f.bitcast(x, integers), filled(I32, 2**31 - 1, size))
        peak = f.builtin(f"vector.reduce.smax.v{size}i32", I32, sizes)
        peak = f.bitcast(f.builtin("smax.i32", I32, peak, f.bitcast(F32(1e-30), I32)), F32)
        # Floats of this size are 1 apart, so the addition rounds, and leaves q in the low bits.
        shifted = f.multiply_add(x, f.splat(f.fdiv(F32(LARGEST_INPUT), peak), size), filled(F32, 1.5 * 2**23, size))
        q, step = f.trunc(f.bitcast(shifted, integers), VectorType(I16, size)), f.fmul(peak, F32(1 / LARGEST_INPUT))
        total = f.sitofp(f.builtin(f"vector.reduce.add.v{size}i32", I32, f.sext(q, integers)), F32)
        place = f.along(f.along(y, f.udiv(column, I64(size)), y_stride), row, block_bytes(size))
        f.write(q, place)
        f.write(step, place, 2 * size)
        f.write(f.fmul(total, step), place, 2 * size + 4)
    return Compiled(f)


@cache
def packed_kernel(kind: Packed, rows: int, processor: Processor) -> Compiled:
    """It works on `rows` rows at once. Given fewer, it reads on past them, and drops those results."""
    f = Function(8, processor)
    matrix, x, x_stride, given, y, y_stride, first, last = f.arguments
    inputs, unit = _field(f, matrix, "inputs"), f.splat(_unit(f, kind, matrix), TILE)
    span, column_bytes = max(kind.block, RUN), TILE * kind.grid.code_bits(kind.bits) / kind.grid.dim / 8
    with f.loop(first, last, TILE) as output:
        totals = [f.variable(filled(F32, 0, TILE)) for _ in range(rows)]
        words = _row_at(f, kind, matrix, output)
        with f.loop(I64(0), inputs, span) as start:
            levels = level_reader(f, kind.grid, kind.bits, words, start)
            for line in range(math.ceil(span * column_bytes / LINE)):
                f.prefetch(f.along(words, f.udiv(start, I64(RUN)), int(RUN * column_bytes)), AHEAD + line * LINE)
            for offset in range(0, span, kind.block):
                column = f.add(start, I64(offset))
                rounded = f.along(x, f.udiv(column, I64(kind.block)), x_stride)
                sums = _integer_sums(f, kind, levels, offset, rounded, rows)
                _add_block(f, kind, sums, rounded, *_qparams_at(f, kind, matrix, output, column), totals)
        for row in reversed(range(rows)):  # a spare row lands on the last, which is written after it
            f.write(f.fmul(f.load(totals[row]), unit), f.along(f.along(y, _below(f, row, given), y_stride), output, 4))
    return Compiled(f)


def _below(f: Function, index: int, count: Value) -> Value:
    return f.builtin("smin.i64", I64, I64(index), f.sub(count, I64(1)))


def _integer_sums(
    f: Function, kind: Packed, levels: Callable[[int], Value], offset: int, rounded: Value, rows: int
) -> list[Value]:
    """Σ code × q over one block, for each row."""
    # With VNNI, each product waits for the sum before it, so few rows keep several sums going at once.
    chains = max(1, 4 // rows) if "avx512vnni" in f.processor.features else 1
    sums = [[filled(I32, 0, TILE)] * chains for _ in range(rows)]
    for pair in range(kind.block // 2):
        codes = levels(offset // 2 + pair)
        for row, own in enumerate(sums):
            q = f.bitcast(f.splat(f.read(I32, rounded, row * block_bytes(kind.block) + 4 * pair), TILE), PAIRS)
            own[pair % chains] = _add_products(f, own[pair % chains], codes, q)
    return [reduce(f.add, own) for own in sums]


def _add_products(f: Function, sums: Value, a: Value, b: Value) -> Value:
    """Lane i gains a[2i] b[2i] + a[2i+1] b[2i+1]."""
    if "avx512vnni" in f.processor.features:
        # The saturating form, though no sum gets that far. LLVM would split the plain one in two, at half the speed.
        return f.builtin("x86.avx512.vpdpwssds.512", SUMS, sums, f.bitcast(a, SUMS), f.bitcast(b, SUMS))
    # LLVM knows this shape, and finds the instruction for it where there is one.
    products = f.mul(*(f.sext(side, VectorType(I32, 2 * TILE)) for side in (a, b)))
    return f.add(sums, f.add(f.pick(products, range(0, 2 * TILE, 2)), f.pick(products, range(1, 2 * TILE, 2))))


def _add_block(
    f: Function, kind: Packed, sums: list[Value], rounded: Value, scales: Value, zeros: Value, totals: list[Value]
) -> None:
    for row, total in enumerate(totals):
        step, step_sum = (f.read(F32, rounded, (row + 1) * block_bytes(kind.block) - back) for back in (8, 4))
        share = f.fmul(f.sitofp(sums[row], FLOATS), f.splat(step, TILE))
        if kind.grid.offsets:  # they are not in units of the scale
            f.store(f.multiply_add(f.fneg(zeros), f.splat(step_sum, TILE), f.load(total)), total)
        elif kind.grid.integer:
            share = f.multiply_add(f.fneg(zeros), f.splat(step_sum, TILE), share)
        f.store(f.multiply_add(share, scales, f.load(total)), total)


@cache
def expanding_kernel(kind: Packed, processor: Processor) -> Compiled:
    """It has no use for x. It writes those outputs' columns of Wᵀ to y, which has a row for each input."""
    f = Function(8, processor)
    matrix, _, _, _, y, y_stride, first, last = f.arguments
    unit = f.splat(_unit(f, kind, matrix), TILE)
    with f.loop(first, last, TILE) as output, f.loop(I64(0), _field(f, matrix, "inputs"), RUN) as start:
        pair_at = level_reader(f, kind.grid, kind.bits, _row_at(f, kind, matrix, output), start)
        for pair in range(RUN // 2):
            column = f.add(start, I64(2 * pair))
            if 2 * pair % kind.block == 0:
                scales, zeros = _qparams_at(f, kind, matrix, output, column)
                zeros = f.fdiv(zeros, scales) if kind.grid.offsets else zeros
            codes = pair_at(pair)
            for parity in (0, 1):
                levels = f.fsub(f.sitofp(f.pick(codes, range(parity, 2 * TILE, 2)), FLOATS), zeros)
                place = f.along(f.along(y, f.sub(output, first), 4), f.add(column, I64(parity)), y_stride)
                f.write(f.fmul(levels, f.fmul(scales, unit)), place)
    return Compiled(f)


@cache
def float_kernel(dtype: torch.dtype, rows: int, processor: Processor) -> Compiled:
    """For an ordinary (outputs, inputs) matrix, and up to `rows` rows. The sums are in float32, whatever its dtype."""
    f = Function(8, processor)
    matrix, x, x_stride, given, y, y_stride, first, last = f.arguments
    weights, inputs = _field(f, matrix, "weights"), _field(f, matrix, "inputs")
    lanes, together = TILE if "avx512bw" in processor.features else TILE // 2, 4 if rows <= 2 else 2
    own_rows = [_below(f, row, given) for row in range(rows)]
    with f.loop(first, last, together) as output:
        outputs = [f.add(output, _below(f, index, f.sub(last, output))) for index in range(together)]
        totals = [[f.variable(filled(F32, 0, lanes)) for _ in outputs] for _ in own_rows]
        with f.loop(I64(0), inputs, RUN) as start:
            # These outputs' weights are one stretch of memory, which is asked for in order.
            passed = f.along(weights, f.along(f.mul(output, inputs), start, together), dtype.itemsize)
            for line in range(together * RUN * dtype.itemsize // LINE):
                f.prefetch(f.along(passed, inputs, together * dtype.itemsize), AHEAD + line * LINE)
            for lane in range(0, RUN, lanes):
                places = (f.along(weights, f.along(start, each, inputs), dtype.itemsize) for each in outputs)
                ws = [_read_floats(f, dtype, place, lane * dtype.itemsize, lanes) for place in places]
                for row, own in zip(own_rows, totals, strict=True):
                    xs = f.read(VectorType(F32, lanes), f.along(f.along(x, row, x_stride), start, 4), 4 * lane)
                    for w, total in zip(ws, own, strict=True):
                        f.store(f.multiply_add(w, xs, f.load(total)), total)
        for row, own in zip(own_rows, totals, strict=True):
            for each, total in zip(outputs, own, strict=True):
                result = f.builtin(f"vector.reduce.fadd.v{lanes}f32", F32, F32(0), f.load(total), fastmath=("reassoc",))
                f.write(result, f.along(f.along(y, row, y_stride), each, 4))
    return Compiled(f)


def _field(f: Function, matrix: Value, name: str) -> Value:
    """Read on entry, and so once, wherever in a loop it is asked for."""
    with f.goto_entry_block():
        return f.read(F32 if name == "unit" else I64, matrix, OFFSETS[name])


def _unit(f: Function, kind: Packed, matrix: Value) -> Value:
    """The factor on every scale: the grid's own, and one that takes a table's integers back to its levels."""
    per_level = 1.0 if kind.grid.integer else whole_levels(kind.grid)[1]
    return f.fmul(_field(f, matrix, "unit"), F32(per_level))


def _row_at(f: Function, kind: Packed, matrix: Value, output: Value) -> Value:
    """The address of a tile's first word."""
    codes_before = f.udiv(f.mul(output, _field(f, matrix, "inputs")), I64(kind.grid.dim))
    return f.along(_field(f, matrix, "weights"), f.udiv(codes_before, I64(8)), kind.grid.code_bits(kind.bits))


def _qparams_at(f: Function, kind: Packed, matrix: Value, output: Value, column: Value) -> tuple[Value, Value]:
    """A tile's scales at a column, and its zero points or offsets."""

    def read(name: str, sharing: int, dtype: torch.dtype) -> Value:
        per_row = f.udiv(_field(f, matrix, "inputs"), I64(sharing))
        before = f.along(f.mul(output, per_row), f.udiv(column, I64(sharing)), TILE)
        nibble = in_nibbles(kind.grid) and dtype == torch.int8
        address = f.along(_field(f, matrix, "scales" if nibble else name), before, dtype.itemsize)
        if name == "scales":
            f.prefetch(address, AHEAD // 8)
        if nibble:
            both = f.zext(f.read(VectorType(I8, TILE), address), SUMS)
            return f.sitofp(
                f.and_(f.lshr(both, filled(I32, 4 * (name == "zeros"), TILE)), filled(I32, 15, TILE)), FLOATS
            )
        return _read_floats(f, dtype, address)

    def applied(name: str) -> Value:
        numbers, block = read(name, kind.group, kind.held), kind.grid.super_block
        return f.fmul(numbers, read(f"super_{name}", block, torch.float16)) if block else numbers

    middle = filled(F32, 2 ** (kind.bits - 1) if kind.grid.integer else 0, TILE)
    return applied("scales"), applied("zeros") if kind.has_zeros else middle


def _read_floats(f: Function, dtype: torch.dtype, address: Value, offset: int = 0, lanes: int = TILE) -> Value:
    floats = VectorType(F32, lanes)
    if dtype == torch.float32:
        return f.read(floats, address, offset)
    if dtype == torch.int8:
        return f.sitofp(f.read(VectorType(I8, lanes), address, offset), floats)
    if dtype == torch.float16:
        return f.fpext(f.read(VectorType(F16, lanes), address, offset), floats)
    # A bfloat16 is the top half of a float32.
    halves = f.zext(f.read(VectorType(I16, lanes), address, offset), VectorType(I32, lanes))
    return f.bitcast(f.shl(halves, filled(I32, 16, lanes)), floats)
