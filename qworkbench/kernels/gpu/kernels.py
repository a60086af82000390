"""y = x Wᵀ + bias in Triton, straight from the tiles of `kernels.tiles`. Sums are in float32.

A program works on some outputs, and on one *split* of the inputs. With few rows there are too few outputs to
keep a GPU busy, so the inputs are split too. Each split then writes its own sums, and `add_splits` adds them up.

Pointers that a layer has no use for (zeros, super_scales, table, bias) are None, and Triton compiles their branches
away. SHARING is how many groups a super-block has. BITS is the width of a code. On a lattice, `table` holds the points,
and LATTICE is the weights in a code, the weights in a point, and the bits of a point's index. Elsewhere it is None.
"""

import triton
import triton.language as tl

TILE = tl.constexpr(16)
RUN = tl.constexpr(32)


@triton.jit
def one_row(
    x, words, scales, zeros, super_scales, super_zeros, table, bias, y, outputs, inputs, group, unit, per_split,
    BITS: tl.constexpr, HELD: tl.constexpr, OFFSETS: tl.constexpr, SHARING: tl.constexpr, LATTICE: tl.constexpr,
    BLOCK: tl.constexpr, RUNS: tl.constexpr, OUTPUTS: tl.constexpr,
):  # fmt: skip
    """Decoding. Tensor cores would idle on one row, so this multiplies and adds. BLOCK inputs share a scale."""
    n = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    start = tl.program_id(1) * per_split
    stop = tl.minimum(start + per_split, inputs)
    totals = tl.zeros((RUNS, OUTPUTS), tl.float32)
    for first in range(start, stop, RUNS * RUN):
        k = first + RUN * tl.arange(0, RUNS)[:, None]
        live = (k < stop) & (n[None, :] < _padded(outputs))
        run = _place(words, n[None, :], k // RUN * BITS, inputs // RUN * BITS)
        for block in tl.static_range(0, RUN, BLOCK):
            products = tl.zeros((RUNS, OUTPUTS), tl.float32)
            x_sum = tl.zeros((RUNS, 1), tl.float32)
            for i in tl.static_range(block, block + BLOCK):
                x_i = tl.load(x + k + i, k < stop, 0.0).to(tl.float32)
                if LATTICE is not None:
                    products += x_i * _lattice_levels(words, table, n[None, :], k, i, inputs, live, BITS, LATTICE)
                else:
                    products += x_i * _raised_levels(_codes(run, i, live, BITS), table, BITS)
                x_sum += x_i
            scale, zero = _qparams(
                scales, zeros, super_scales, super_zeros, table, n[None, :], (k + block) // group, inputs // group,
                live, BITS, HELD, OFFSETS, SHARING,
            )  # fmt: skip
            totals += scale * (products - zero * x_sum)
    _store(y + tl.program_id(1) * outputs + n, tl.sum(totals, 0) * unit, bias, n, n < outputs)


@triton.jit
def many_rows(
    x, words, scales, zeros, super_scales, super_zeros, table, bias, y, outputs, inputs, group, unit, per_split, rows,
    BITS: tl.constexpr, HELD: tl.constexpr, OFFSETS: tl.constexpr, SHARING: tl.constexpr, LATTICE: tl.constexpr,
    BLOCK: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr,
):  # fmt: skip
    """Prefill, and decoding of up to 16 rows. Weights are expanded in registers, and go to the tensor cores."""
    n = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    m = (tl.program_id(2) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    start = tl.program_id(1) * per_split
    totals = tl.zeros((ROWS, OUTPUTS), tl.float32)
    for first in range(start, tl.minimum(start + per_split, inputs), BLOCK):
        given = tl.load(x + m * inputs + first + tl.arange(0, BLOCK)[None, :], m < rows, 0.0)
        W = _weights(
            words, scales, zeros, super_scales, super_zeros, table, n, first, outputs, inputs, group, unit,
            BITS, HELD, OFFSETS, SHARING, LATTICE, BLOCK, OUTPUTS,
        )  # fmt: skip
        totals = tl.dot(given, W.to(given.dtype), totals, input_precision="ieee")
    place = y + (tl.program_id(1) * rows + m) * outputs + n[None, :]
    _store(place, totals, bias, n[None, :], (m < rows) & (n[None, :] < outputs))


@triton.jit
def add_splits(parts, bias, y, outputs, size, splits, ELEMENTS: tl.constexpr):
    i = tl.program_id(0) * ELEMENTS + tl.arange(0, ELEMENTS)
    totals = tl.zeros((ELEMENTS,), tl.float32)
    for split in range(splits):
        totals += tl.load(parts + split * size + i, i < size, 0.0)
    _store(y + i, totals, bias, i % outputs, i < size)


@triton.jit
def expand(
    words, scales, zeros, super_scales, super_zeros, table, y, outputs, inputs, group, unit,
    BITS: tl.constexpr, HELD: tl.constexpr, OFFSETS: tl.constexpr, SHARING: tl.constexpr, LATTICE: tl.constexpr,
    BLOCK: tl.constexpr, OUTPUTS: tl.constexpr,
):  # fmt: skip
    """Write Wᵀ itself to y, for an ordinary product."""
    n, first = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS), tl.program_id(1) * BLOCK
    W = _weights(
        words, scales, zeros, super_scales, super_zeros, table, n, first, outputs, inputs, group, unit,
        BITS, HELD, OFFSETS, SHARING, LATTICE, BLOCK, OUTPUTS,
    )  # fmt: skip
    k = (first + tl.arange(0, BLOCK)).to(tl.int64)[:, None]
    _store(y + k * outputs + n[None, :], W, None, n[None, :], n[None, :] < outputs)


@triton.jit
def _weights(
    words, scales, zeros, super_scales, super_zeros, table, n, first, outputs, inputs, group, unit,
    BITS: tl.constexpr, HELD: tl.constexpr, OFFSETS: tl.constexpr, SHARING: tl.constexpr, LATTICE: tl.constexpr,
    BLOCK: tl.constexpr, OUTPUTS: tl.constexpr,
):  # fmt: skip
    """(BLOCK, OUTPUTS) of Wᵀ, from the input `first` on. They lie within one group."""
    live = n[None, :] < _padded(outputs)
    row = _place(words, n[None, :], 0, inputs // RUN * BITS)
    if LATTICE is not None:
        i = tl.arange(0, BLOCK)[:, None]
        levels = _lattice_levels(words, table, n[None, :], first, i, inputs, live, BITS, LATTICE)
    elif 16 % BITS == 0:  # no code spills out of its word, so each word is loaded once and fanned out
        PER_WORD: tl.constexpr = 32 // BITS
        word = tl.load(row + (first // PER_WORD + tl.arange(0, BLOCK // PER_WORD))[:, None] * TILE, live, 0)
        i = tl.arange(0, PER_WORD)[None, :, None]
        codes = tl.reshape(word[:, None, :] >> (i // 2 * BITS + i % 2 * 16) & (1 << BITS) - 1, (BLOCK, OUTPUTS))
        levels = _raised_levels(codes, table, BITS)
    else:
        levels = _raised_levels(_codes(row, first + tl.arange(0, BLOCK)[:, None], live, BITS), table, BITS)
    scale, zero = _qparams(
        scales, zeros, super_scales, super_zeros, table, n[None, :], first // group, inputs // group,
        live, BITS, HELD, OFFSETS, SHARING,
    )  # fmt: skip
    return (levels - zero) * (scale * unit)


@triton.jit
def _codes(words, i, live, BITS: tl.constexpr):
    """Code i after each of these words."""
    bit, half = i // 2 * BITS, i % 2 * 16
    codes = (tl.load(words + bit // 16 * TILE, live, 0) >> half & 0xFFFF) >> bit % 16
    if 16 % BITS != 0:
        spilt = tl.load(words + (bit // 16 + 1) * TILE, live & (bit % 16 + BITS > 16), 0)
        codes |= spilt >> half << 16 - bit % 16
    return codes & (1 << BITS) - 1


@triton.jit
def _lattice_levels(words, points, n, first, i, inputs, live, BITS: tl.constexpr, LATTICE: tl.constexpr):
    """The level of input first + i, where a code begins at `first`. `grids.common.lattice` says what a code holds."""
    DIM: tl.constexpr = LATTICE[0]
    WIDTH: tl.constexpr = LATTICE[1]
    INDEX_BITS: tl.constexpr = LATTICE[2]
    SIGNS: tl.constexpr = BITS - DIM // WIDTH * INDEX_BITS
    bit, row = (first // DIM + i // DIM) * BITS, _place(words, n, 0, inputs // DIM // RUN * BITS)
    low = tl.load(row + bit // 32 * TILE, live, 0).to(tl.int64) & (1 << 32) - 1
    high = tl.load(row + (bit + BITS - 1) // 32 * TILE, live, 0).to(tl.int64)
    code = ((high << 32 | low) >> bit % 32).to(tl.int32)
    signs = code >> BITS - SIGNS & (1 << SIGNS) - 1
    if SIGNS < DIM:  # the last is the parity of the others
        parity = signs ^ signs >> 4
        parity ^= parity >> 2
        signs |= ((parity ^ parity >> 1) & 1) << SIGNS
    size = tl.load(points + (code >> i % DIM // WIDTH * INDEX_BITS & (1 << INDEX_BITS) - 1) * WIDTH + i % WIDTH)
    return tl.where((signs >> i % DIM & 1) == 1, -size, size)


@triton.jit
def _raised_levels(codes, table, BITS: tl.constexpr):
    """A table's levels; or 2^BITS + code, a float whose mantissa is the code. Converting an integer is slower."""
    if table is not None:
        return tl.load(table + codes)
    return (codes << 23 - BITS | 127 + BITS << 23).to(tl.float32, bitcast=True)


@triton.jit
def _qparams(
    scales, zeros, super_scales, super_zeros, table, n, index, groups, live,
    BITS: tl.constexpr, HELD: tl.constexpr, OFFSETS: tl.constexpr, SHARING: tl.constexpr,
):  # fmt: skip
    """A group's scales, and its zero points, raised as the levels are."""
    scale = _number(_place(scales, n, index, groups), live, HELD)
    if super_scales is not None:
        scale *= _number(_place(super_scales, n, index // SHARING, groups // SHARING), live, "float16")
    if zeros is not None:
        zero = _number(_place(zeros, n, index, groups), live, "high nibble" if HELD == "nibble" else HELD)
        if super_zeros is not None:
            zero *= _number(_place(super_zeros, n, index // SHARING, groups // SHARING), live, "float16")
        if OFFSETS:
            zero /= tl.where(scale == 0, 1.0, scale)  # a scale is 0 only beyond the layer's edge
        zero += 1 << BITS
    else:
        zero = tl.full((1, 1), 1.5 * (1 << BITS) if table is None else 0.0, tl.float32)
    return scale, zero


@triton.jit
def _number(pointer, live, HELD: tl.constexpr):
    bits = tl.load(pointer, live, 0)
    if HELD == "bfloat16":  # the top half of a float32, which a T4 can read too
        number = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif HELD == "int8":
        number = bits.to(tl.float32)
    elif HELD == "nibble":
        number = (bits & 15).to(tl.float32)
    elif HELD == "high nibble":
        number = (bits >> 4 & 15).to(tl.float32)
    elif HELD == "float16":
        number = bits.to(tl.float16, bitcast=True).to(tl.float32)
    else:
        number = bits.to(tl.float32, bitcast=True)
    return number


@triton.jit
def _place(tiled, n, index, per_row):
    """Where entry `index` of output n lies, in a (tiles, per_row, 16) tensor."""
    return tiled + (n // TILE * per_row + index) * TILE + n % TILE


@triton.jit
def _padded(outputs):
    return (outputs + TILE - 1) // TILE * TILE


@triton.jit
def _store(place, totals, bias, n, live):
    if bias is not None:
        totals += tl.load(bias + n + tl.zeros_like(live.to(tl.int32)), live, 0.0).to(tl.float32)
    tl.store(place, totals.to(place.dtype.element_ty), live)
