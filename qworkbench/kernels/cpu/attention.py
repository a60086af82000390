"""Attention over a cache that is kept in pages, as in vLLM (Kwon et al., 2023), so that it grows without a copy.

A page holds 64 tokens: (blocks, kv heads, keys and values, 64 × head size). Keys lie with their tokens side by side,
and values with their channels side by side. So scores and outputs both come from one small matrix product.
"""

import math
from functools import cache
from typing import Any

import numpy as np

from qworkbench.hardware.jit import F32, I64, Compiled, Function, Processor
from qworkbench.kernels.cpu.kernels import FLOATS
from qworkbench.kernels.cpu.levels import LINE
from qworkbench.kernels.cpu.primitives import array_at, call_kernel, exp, floats_at, helper
from qworkbench.kernels.tiles import TILE

PAGE = 64
QUERIES = 4  # that read a head's keys together


@helper
def padded(size: int) -> int:
    return size + -size % TILE


@cache
def product_kernel(rows: int, head_size: int, processor: Processor) -> Compiled:
    """C += A B, for `rows` rows: kernel(A, its stride, B, its stride, C, its stride, B's rows, B's columns).

    Each sum is taken in order, so neither the number of rows nor a cut between pages changes a bit of it.
    """
    f = Function(8, processor)
    a, a_stride, b, b_stride, c, c_stride, depth, width = f.arguments
    in_registers = 4 if "avx512bw" in processor.features else 2 if rows <= 3 else 1
    vectors = math.gcd(math.ceil(head_size / TILE), in_registers)
    with f.loop(I64(0), width, vectors * TILE) as column:
        places = [f.along(f.along(c, I64(row), c_stride), column, 4) for row in range(rows)]
        sums = [[f.variable(f.read(FLOATS, place, LINE * i)) for i in range(vectors)] for place in places]
        with f.loop(I64(0), depth) as k:
            here = f.along(f.along(b, k, b_stride), column, 4)
            line = [f.read(FLOATS, here, LINE * i) for i in range(vectors)]
            for i in range(vectors):
                f.prefetch(here, 4096 + LINE * i)
            for row, own in enumerate(sums):
                factor = f.splat(f.read(F32, f.along(f.along(a, I64(row), a_stride), k, 4)), TILE)
                for total, vector in zip(own, line, strict=True):
                    f.store(f.multiply_add(factor, vector, f.load(total)), total)
        for place, own in zip(places, sums, strict=True):
            for i, total in enumerate(own):
                f.write(f.load(total), place, LINE * i)
    return Compiled(f)


@helper
def _keys_at(step: Any, pages: int, page: int, block: int, kv_head: int) -> int:
    """The values follow them."""
    start = array_at(pages, page + 1, np.int64)[page]
    return start + (block * step.kv_heads + kv_head) * 2 * 4 * PAGE * padded(step.head_size)


@helper
def store(step: Any, op: Any, row: int) -> None:
    """Put a row's keys, from x, and its values, from y, in its sequence's cache."""
    size, wide, own = step.head_size, padded(step.head_size), array_at(step.rows, (row + 1, 2), np.int64)[row]
    page, place = divmod(own[0], PAGE)
    for kv_head in range(step.kv_heads):
        held = floats_at(_keys_at(step, own[1], page, op.count, kv_head), 2 * PAGE * wide)
        key = floats_at(op.x + row * op.x_stride + 4 * kv_head * size, size)
        value = floats_at(op.y + row * op.y_stride + 4 * kv_head * size, size)
        for i in range(size):
            held[i * PAGE + place] = key[i]
        for i in range(size):
            held[(PAGE + place) * wide + i] = value[i]


@helper
def attend(step: Any, op: Any, count: int, part: int, scores: np.ndarray, vectors: np.ndarray) -> None:
    """This part's share of the queries in x. Those of one sequence and kv head are taken a few at a time."""
    rows, group = array_at(step.rows, (count, 2), np.int64), step.heads // step.kv_heads
    first = task = 0
    while first < count:
        last = first + 1
        while last < count and rows[last, 1] == rows[first, 1]:
            last += 1
        for kv_head in range(step.kv_heads):
            for start in range(first * group, last * group, QUERIES):
                if task % step.parts == part:
                    _attend(step, op, rows, kv_head, start, min(QUERIES, last * group - start), scores, vectors)
                task += 1
        first = last


@helper
def _attend(
    step: Any, op: Any, rows: np.ndarray, kv_head: int, start: int, count: int, scores: np.ndarray, vectors: np.ndarray
) -> None:
    """Query n is that of row n // group, for the kv head's (n % group)th head. `op.width` is the window."""
    size, wide, group = step.head_size, padded(step.head_size), step.heads // step.kv_heads
    kernel, pages = array_at(op.kernels, QUERIES, np.int64)[count - 1], rows[start // group, 1]
    oldest, end = max(0, rows[start // group, 0] + 1 - op.width), rows[(start + count - 1) // group, 0] + 1
    first_page, last_page = oldest // PAGE, (end - 1) // PAGE
    at_scores, at_vectors = scores.ctypes.data, vectors.ctypes.data

    for n in range(count):
        row, head = (start + n) // group, kv_head * group + (start + n) % group
        query, scaled = floats_at(op.x + row * op.x_stride + 4 * head * size, size), vectors[n]
        for i in range(size):
            scaled[i] = query[i] * op.factor
        scores[n, first_page * PAGE : (last_page + 1) * PAGE] = 0
    for page in range(first_page, last_page + 1):
        keys, own = _keys_at(step, pages, page, op.count, kv_head), at_scores + 4 * page * PAGE
        width = min(PAGE, end - page * PAGE)
        call_kernel(kernel, at_vectors, vectors.strides[0], keys, 4 * PAGE, own, scores.strides[0], size, width)

    for n in range(count):
        after = rows[(start + n) // group, 0] + 1
        seen = max(0, after - op.width)
        _softmax(scores[n, seen:after], op.constant)
        scores[n, oldest:seen] = 0
        scores[n, after:end] = 0
        vectors[n] = 0
    for page in range(first_page, last_page + 1):
        begin = max(oldest, page * PAGE)
        values = _keys_at(step, pages, page, op.count, kv_head) + 4 * wide * (PAGE + begin % PAGE)
        own, depth = at_scores + 4 * begin, min(end, (page + 1) * PAGE) - begin
        call_kernel(kernel, own, scores.strides[0], values, 4 * wide, at_vectors, vectors.strides[0], depth, wide)

    for n in range(count):
        row, head = (start + n) // group, kv_head * group + (start + n) % group
        out, attended = floats_at(op.y + row * op.y_stride + 4 * head * size, size), vectors[n]
        for i in range(size):
            out[i] = attended[i]


@helper
def softmax(x: np.ndarray) -> None:
    # Flipping the low bits of the negative ones orders floats as integers, whose maximum a loop can take in vectors.
    bits, largest = x.view(np.int32), np.int32(-(2**31))
    for i in range(len(x)):
        largest = max(largest, np.int32(bits[i] ^ (bits[i] >> 31 & 0x7FFFFFFF)))
    top, total = np.int32(largest ^ (largest >> 31 & 0x7FFFFFFF)).view(np.float32), np.float32(0)
    for i in range(len(x)):
        x[i] = exp(max(x[i] - top, np.float32(-60)))  # any less, and its products would be denormal, which is slow
        total += x[i]
    for i in range(len(x)):
        x[i] /= total


@helper
def _softmax(scores: np.ndarray, cap: float) -> None:
    if cap:  # cap × tanh(score / cap)
        for i in range(len(scores)):
            scores[i] = cap - np.float32(2) * cap / (np.float32(1) + exp(np.float32(2) * scores[i] / cap))
    softmax(scores)
