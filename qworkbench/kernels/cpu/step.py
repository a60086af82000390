"""Many tokens through a whole model, in one call.

The model is a list of operations on tensors that have a row for each token; `program` writes it. Operations come in
*phases*, and each phase is cut into one part for each thread. A thread claims the next part, waits until all earlier
phases are done, and does it. No row's arithmetic depends on the others, so a batch changes no bit of a result.
"""

import math
from typing import Any

import numpy as np

from qworkbench.kernels.cpu.attention import PAGE, QUERIES, attend, padded, softmax, store
from qworkbench.kernels.cpu.kernels import MATRIX
from qworkbench.kernels.cpu.primitives import array_at, call_kernel, count_up, exp, floats_at, helper, share, wait_for
from qworkbench.kernels.tiles import TILE

# Threads share the rows of these,
NORM, ADD, ROPE, STORE, ROUND, GATHER, COMBINE = range(7)
# the columns of these, and the queries of attention. One thread routes.
PROJECT, SILU, GELU, GELU_TANH, ATTEND, ROUTE = range(7, 13)

# An operation reads x and writes y, whose strides are in bytes. `span` is the address of its first row and their
# number, and `whole` that of the span which its rounded inputs were made for. `program` explains the rest.
OP = np.dtype(
    [(name, np.int64) for name in ("kind", "span", "whole", "x", "x_stride", "y", "y_stride", "width", "count")]
    + [("table", np.int64), ("kernels", np.int64), ("factor", np.float32), ("constant", np.float32)]
)
# rows: the address of each row's position and table of pages. starts: that of each phase's first operation.
STEP = np.dtype(
    [(name, np.int64) for name in ("ops", "starts", "phases", "parts", "counters", "rows", "longest", "tallest")]
    + [(name, np.int64) for name in ("heads", "kv_heads", "head_size")]
)
# The two counters are this many bytes apart, so that they never share a cache line.
DONE = 128
CACHED_WEIGHTS = 2**16  # so many stay in a core's cache while each panel of rows reads them


def run_program(step_address: int) -> None:
    step = array_at(step_address, 1, STEP)[0]
    starts = array_at(step.starts, step.phases + 1, np.int64)
    ops = array_at(step.ops, starts[step.phases], OP)
    scores = np.empty((QUERIES, step.longest + PAGE), np.float32)
    vectors = np.empty((QUERIES, padded(step.head_size)), np.float32)
    while True:
        phase, part = divmod(count_up(step.counters), step.parts)
        if phase >= step.phases:
            break
        wait_for(step.counters + DONE, phase * step.parts)
        for index in range(starts[phase], starts[phase + 1]):
            op = ops[index]
            first, count = array_at(op.span, 2, np.int64)
            if count == 0:
                continue
            if op.kind < PROJECT:
                begin, end = share(count, 1, part, step.parts)
                for row in range(first + begin, first + end):
                    _on_row(step, op, row)
            elif op.kind == ATTEND:
                attend(step, op, count, part, scores, vectors)
            elif op.kind == ROUTE:
                if part == 0:
                    _route(op, count)
            else:
                begin, end = share(op.width, TILE, part, step.parts)
                if op.kind == PROJECT:
                    _project(op, first, count, begin, end, step.tallest)
                else:
                    _gate(op, first, count, begin, end)
        count_up(step.counters + DONE)


@helper
def _on_row(step: Any, op: Any, row: int) -> None:
    at_x, at_y, width = op.x + row * op.x_stride, op.y + row * op.y_stride, op.width
    if op.kind == NORM:
        for head in range(op.count):
            x, y = floats_at(at_x + 4 * head * width, width), floats_at(at_y + 4 * head * width, width)
            _norm(x, floats_at(op.table, width), op.constant, y)
    elif op.kind == ADD:
        factor = op.factor
        if op.table:
            factor /= np.float32(1) + exp(-floats_at(op.table + row * op.count, 1)[0])
        _add(floats_at(at_y, width), floats_at(at_x, width), factor)
    elif op.kind == ROPE:
        turns = floats_at(op.table + 4 * row * width, width)
        for head in range(op.count):
            _rope(floats_at(at_x + 4 * head * step.head_size, width), turns[: width // 2], turns[width // 2 :])
    elif op.kind == STORE:
        store(step, op, row)
    elif op.kind == ROUND:
        call_kernel(op.kernels, 0, at_x, 0, 1, at_y, _rounded_stride(op, op.y_stride), 0, width)
    elif op.kind == GATHER:
        source, y = array_at(op.table, row + 1, np.int64)[row], floats_at(at_y, width)
        y[:] = 0
        _add(y, floats_at(op.x + source * op.x_stride, width), np.float32(1))
    else:
        y, (_, places, weights) = floats_at(at_y, width), array_at(op.table, 3, np.int64)
        y[:] = 0
        for choice in range(row * op.count, (row + 1) * op.count):
            x = floats_at(op.x + array_at(places, choice + 1, np.int64)[choice] * op.x_stride, width)
            _add(y, x, floats_at(weights, choice + 1)[choice])


@helper
def _rounded_stride(op: Any, block_bytes: int) -> int:
    """From one block of rounded inputs to the next. An odd number of rows spreads them over the cache's sets."""
    return (array_at(op.whole, 2, np.int64)[1] | 1) * block_bytes


@helper
def _project(op: Any, first: int, count: int, begin: int, end: int, tallest: int) -> None:
    """The outputs from `begin` to `end` of a linear layer. `op.count` is 1 if x is rounded."""
    matrix, kernels = array_at(op.table, 1, MATRIX)[0], array_at(op.kernels, tallest + 1, np.int64)
    x_stride = _rounded_stride(op, op.x_stride) if op.count else op.x_stride
    at_once = max(1, end - begin) if count <= tallest else TILE * max(4, CACHED_WEIGHTS // (TILE * matrix.inputs))
    for start in range(begin, end, at_once):
        for row in range(first, first + count, tallest):
            rows, x, y = min(tallest, first + count - row), op.x + row * op.x_stride, op.y + row * op.y_stride
            call_kernel(kernels[rows], op.table, x, x_stride, rows, y, op.y_stride, start, min(end, start + at_once))
    if matrix.bias:
        for row in range(first, first + count):
            y = floats_at(op.y + row * op.y_stride + 4 * begin, end - begin)
            _add(y, floats_at(matrix.bias + 4 * begin, end - begin), np.float32(1))


@helper
def _add(total: np.ndarray, x: np.ndarray, factor: float) -> None:
    for i in range(len(x)):
        total[i] += factor * x[i]


@helper
def _norm(x: np.ndarray, gain: np.ndarray, epsilon: float, out: np.ndarray) -> None:
    squares = np.float32(0)
    for i in range(len(x)):
        squares += x[i] * x[i]
    factor = np.float32(1) / np.sqrt(squares / np.float32(len(x)) + epsilon)
    for i in range(len(x)):
        out[i] = x[i] * factor * gain[i]


@helper
def _rope(x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> None:
    low, high = x[: len(cos)], x[len(cos) :]
    for i in range(len(cos)):
        low[i], high[i] = low[i] * cos[i] - high[i] * sin[i], high[i] * cos[i] + low[i] * sin[i]


@helper
def _gate(op: Any, first: int, count: int, begin: int, end: int) -> None:
    """y = activation(y) × x"""
    f = np.float32
    for row in range(first, first + count):
        up = floats_at(op.x + row * op.x_stride + 4 * begin, end - begin)
        gate = floats_at(op.y + row * op.y_stride + 4 * begin, end - begin)
        if op.kind == SILU:
            for i in range(end - begin):
                gate[i] = gate[i] / (f(1) + exp(-gate[i])) * up[i]
        elif op.kind == GELU_TANH:  # (1 + tanh(u)) / 2 is the sigmoid of 2u
            for i in range(end - begin):
                twice = f(1.5957691216) * gate[i] * (f(1) + f(0.044715) * gate[i] * gate[i])
                gate[i] = gate[i] / (f(1) + exp(-twice)) * up[i]
        else:
            for i in range(end - begin):
                gate[i] = gate[i] * f(0.5) * (f(1) + math.erf(gate[i] * f(0.7071067812))) * up[i]


@helper
def _route(op: Any, rows: int) -> None:
    """Choose `op.count` experts for each row, from the router's logits in x, and sort the choices by expert.

    The table has the addresses of each place's row, each choice's place, and each choice's weight.
    y gets each expert's span of places. With `op.factor`, a row's weights add up to 1.
    """
    choices, tables = rows * op.count, array_at(op.table, 3, np.int64)
    sources, places = array_at(tables[0], choices, np.int64), array_at(tables[1], choices, np.int64)
    weights, spans = floats_at(tables[2], choices), array_at(op.y, (op.width, 2), np.int64)
    spans[:] = 0
    for row in range(rows):
        odds, total = floats_at(op.x + row * op.x_stride, op.width), np.float32(0)
        softmax(odds)
        for choice in range(row * op.count, (row + 1) * op.count):
            expert = np.argmax(odds)
            places[choice], weights[choice] = expert, odds[expert]
            total += odds[expert]
            odds[expert] = -1
            spans[expert, 1] += 1
        for choice in range(row * op.count, (row + 1) * op.count):
            weights[choice] /= total if op.factor else np.float32(1)
    end = 0
    for span in spans:
        end += span[1]
        span[0] = end
    for choice in range(choices):  # each span is filled from its end, and so comes to start at its first place
        spans[places[choice], 0] -= 1
        places[choice] = spans[places[choice], 0]
        sources[places[choice]] = choice // op.count
