"""y = x Wᵀ + bias in Triton, straight from the tiles of `kernels.tiles`. Sums are in float32.

A program works on some outputs. With a few rows there are too few outputs to keep a GPU busy, so `many_rows` also
*splits* the inputs. Each split then writes its own sums, and `add_splits` adds them up.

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
    x, words, scales, zeros, super_scales, super_zeros, table, bias, y, outputs, unit,
    INPUTS: tl.constexpr, GROUP: tl.constexpr, BITS: tl.constexpr, HELD: tl.constexpr, OFFSETS: tl.constexpr,
    SHARING: tl.constexpr, LATTICE: tl.constexpr, BLOCK: tl.constexpr, RUNS: tl.constexpr,
):  # fmt: skip
    """Decoding, a tile to a program. Tensor cores would idle on one row, so this multiplies and adds.

    Memory is read so fast that there is time for only a few instructions a weight. A code that is masked where it
    lies is already a float, though a tiny one: code × 2^(place − 149). So it is x that is scaled, to make up for that.
    BLOCK inputs share a scale.
    """
    n = tl.program_id(0) * TILE + tl.arange(0, TILE)[None, :]
    totals = tl.zeros((RUNS, TILE), tl.float32)
    starts = RUN * tl.arange(0, RUNS)[:, None]
    coming = _run(words, n, starts, INPUTS, BITS if LATTICE is None else 0)
    for first in range(0, INPUTS, RUNS * RUN):
        k, run = first + starts, coming
        coming = _run(words, n, k + RUNS * RUN, INPUTS, BITS if LATTICE is None else 0)  # on its way meanwhile
        live = k < INPUTS
        for block in tl.static_range(0, RUN, BLOCK):
            products = tl.zeros((RUNS, TILE), tl.float32)
            x_sum = tl.zeros((RUNS, 1), tl.float32)
            for i in tl.static_range(block, block + BLOCK):
                x_i = _input(x + k, i, live)
                if LATTICE is not None:
                    products += x_i * _lattice_levels(words, table, n, k, i, INPUTS, live, BITS, LATTICE)
                else:
                    products += _term(x_i, run, i, table, BITS)
                x_sum += x_i
            scale, offset = _qparams(
                scales, zeros, super_scales, super_zeros, table, n, (k + block) // GROUP, INPUTS // GROUP,
                live, BITS, HELD, OFFSETS, SHARING,
            )  # fmt: skip
            if table is None:
                totals += scale * (products * 2.0 ** (149 - 64)) - offset * x_sum
            else:
                totals += scale * products
    _store(y + n, tl.sum(totals, 0, keep_dims=True) * unit, bias, n, n < outputs)


@triton.jit
def many_rows(
    x, words, scales, zeros, super_scales, super_zeros, table, bias, y, outputs, unit, per_split, rows,
    INPUTS: tl.constexpr, GROUP: tl.constexpr, BITS: tl.constexpr, HELD: tl.constexpr, OFFSETS: tl.constexpr,
    SHARING: tl.constexpr, LATTICE: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr,
):  # fmt: skip
    """Prefill, and decoding of several rows. Weights are expanded in registers, and go to the tensor cores.

    It works out yᵀ = W xᵀ, since tensor cores want at least 64 rows on the left, and only 16 columns on the right.
    """
    n = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    m = (tl.program_id(2) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[None, :]
    start = tl.program_id(1) * per_split
    totals = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for first in range(start, tl.minimum(start + per_split, INPUTS), BLOCK):
        given = tl.load(x + m * INPUTS + tl.multiple_of(first, BLOCK) + tl.arange(0, BLOCK)[:, None], m < rows, 0.0)
        W = _weights(
            words, scales, zeros, super_scales, super_zeros, table, n, first, outputs, unit,
            INPUTS, GROUP, BITS, HELD, OFFSETS, SHARING, LATTICE, BLOCK, OUTPUTS,
        )  # fmt: skip
        totals = tl.dot(tl.trans(W.to(given.dtype)), given, totals, input_precision="ieee")
    place = y + (tl.program_id(1) * rows + m) * outputs + n[:, None]
    _store(place, totals, bias, n[:, None], (m < rows) & (n[:, None] < outputs))


@triton.jit
def add_splits(parts, bias, y, outputs, size, splits, ELEMENTS: tl.constexpr):
    i = tl.program_id(0) * ELEMENTS + tl.arange(0, ELEMENTS)
    totals = tl.zeros((ELEMENTS,), tl.float32)
    for split in range(splits):
        totals += tl.load(parts + split * size + i, i < size, 0.0)
    _store(y + i, totals, bias, i % outputs, i < size)


@triton.jit
def expand(
    words, scales, zeros, super_scales, super_zeros, table, y, outputs, unit,
    INPUTS: tl.constexpr, GROUP: tl.constexpr, BITS: tl.constexpr, HELD: tl.constexpr, OFFSETS: tl.constexpr,
    SHARING: tl.constexpr, LATTICE: tl.constexpr, BLOCK: tl.constexpr, OUTPUTS: tl.constexpr,
):  # fmt: skip
    """Write Wᵀ itself to y, for an ordinary product."""
    n, first = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS), tl.program_id(1) * BLOCK
    W = _weights(
        words, scales, zeros, super_scales, super_zeros, table, n, first, outputs, unit,
        INPUTS, GROUP, BITS, HELD, OFFSETS, SHARING, LATTICE, BLOCK, OUTPUTS,
    )  # fmt: skip
    k = (first + tl.arange(0, BLOCK)).to(tl.int64)[:, None]
    _store(y + k * outputs + n[None, :], W, None, n[None, :], n[None, :] < outputs)


@triton.jit
def _run(words, n, k, INPUTS: tl.constexpr, BITS: tl.constexpr):
    """The BITS words of the run that begins at input k."""
    run = ()
    for j in tl.static_range(BITS):
        word = tl.load(_place(words, n, k // RUN * BITS, INPUTS // RUN * BITS) + j * TILE, k < INPUTS, 0)
        run += (word.to(tl.uint32),)  # type: ignore[assignment]
    return run


@triton.jit
def _term(x, run, i: tl.constexpr, table, BITS: tl.constexpr):
    """x times the level of the run's code i. Without a table, it is times 2^(64 − 149) too."""
    WORD: tl.constexpr = i // 2 * BITS // 16
    BIT: tl.constexpr = i // 2 * BITS % 16
    PLACE: tl.constexpr = BIT + i % 2 * 16
    MASK: tl.constexpr = (1 << BITS) - 1
    if BIT + BITS > 16:  # it spills into the next word
        code = (run[WORD] >> PLACE & (1 << 16 - BIT) - 1 | run[WORD + 1] >> i % 2 * 16 << 16 - BIT) & MASK
        term = x * 2.0**64 * code.to(tl.float32, bitcast=True) if table is None else x * tl.load(table + code)
    elif table is not None:
        term = x * tl.load(table + (run[WORD] >> PLACE & MASK))
    else:
        DROP: tl.constexpr = 8 if PLACE + BITS > 24 else 0  # the top byte of a float is no mantissa
        in_place = run[WORD] >> DROP & MASK << PLACE - DROP
        term = x * 2.0 ** (64 - PLACE + DROP) * in_place.to(tl.float32, bitcast=True)
    return term


@triton.jit
def _input(x, i: tl.constexpr, live):
    """x[i] in float32. It is cut from a load of 8 bytes, which its neighbours share."""
    SIZE: tl.constexpr = x.dtype.element_ty.primitive_bitwidth
    word = (tl.load(x.to(tl.pointer_type(tl.int64)) + i * SIZE // 64, live, 0) >> i * SIZE % 64 // 32 * 32).to(tl.int32)
    if x.dtype.element_ty == tl.float16:
        return (word >> i % 2 * 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    if x.dtype.element_ty == tl.bfloat16:  # the top half of a float32
        word = word << 16 if i % 2 == 0 else word & -65536
    return word.to(tl.float32, bitcast=True)


@triton.jit
def _weights(
    words, scales, zeros, super_scales, super_zeros, table, n, first, outputs, unit,
    INPUTS: tl.constexpr, GROUP: tl.constexpr, BITS: tl.constexpr, HELD: tl.constexpr, OFFSETS: tl.constexpr,
    SHARING: tl.constexpr, LATTICE: tl.constexpr, BLOCK: tl.constexpr, OUTPUTS: tl.constexpr,
):  # fmt: skip
    """(BLOCK, OUTPUTS) of Wᵀ, from the input `first` on. They are made in stretches that lie within one group."""
    WHOLE_WORDS: tl.constexpr = LATTICE is None and 16 % BITS == 0  # no code spills out of its word
    STRETCH: tl.constexpr = 32 // BITS if WHOLE_WORDS else 16
    k, i = first + STRETCH * tl.arange(0, BLOCK // STRETCH)[:, None, None], tl.arange(0, STRETCH)[None, :, None]
    n = n[None, None, :]
    live, row = n < _padded(outputs), _place(words, n, 0, INPUTS // RUN * BITS)
    if LATTICE is not None:
        levels = _lattice_levels(words, table, n, k, i, INPUTS, live, BITS, LATTICE)
    else:
        if WHOLE_WORDS:  # each is loaded once, and fanned out
            codes = tl.load(row + k // STRETCH * TILE, live, 0) >> (i // 2 * BITS + i % 2 * 16) & (1 << BITS) - 1
        else:
            codes = _codes(row, k + i, live, BITS)
        if table is not None:
            levels = tl.load(table + codes)
        else:  # 2²³ + code is a float whose mantissa is the code. Converting an integer is slower.
            levels = (codes | 150 << 23).to(tl.float32, bitcast=True) - 2.0**23
    scale, offset = _qparams(
        scales, zeros, super_scales, super_zeros, table, n, k // GROUP, INPUTS // GROUP,
        live, BITS, HELD, OFFSETS, SHARING,
    )  # fmt: skip
    return tl.reshape(levels * (scale * unit) - offset * unit, (BLOCK, OUTPUTS))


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
def _qparams(
    scales, zeros, super_scales, super_zeros, table, n, index, groups, live,
    BITS: tl.constexpr, HELD: tl.constexpr, OFFSETS: tl.constexpr, SHARING: tl.constexpr,
):  # fmt: skip
    """A group's scales and offsets: weight = scale × level − offset."""
    scale = _number(_place(scales, n, index, groups), live, HELD)
    if super_scales is not None:
        scale *= _number(_place(super_scales, n, index // SHARING, groups // SHARING), live, "float16")
    if zeros is not None:
        offset = _number(_place(zeros, n, index, groups), live, "high nibble" if HELD == "nibble" else HELD)
        if super_zeros is not None:
            offset *= _number(_place(super_zeros, n, index // SHARING, groups // SHARING), live, "float16")
        if not OFFSETS:  # it is a zero point
            offset *= scale
    else:
        offset = scale * (1 << BITS - 1 if table is None else 0)
    return scale, offset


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
