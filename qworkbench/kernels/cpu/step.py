"""One token through a whole Llama-shaped model, in one call.

The work is a row of *phases*: five for each block, and then the head. Each phase is cut into one part for
each thread. A thread claims the next part, waits until all earlier phases are done, and does it.
"""

from typing import Any

import numpy as np

from qworkbench.kernels.cpu.kernels import MATRIX
from qworkbench.kernels.cpu.primitives import array_at, call_kernel, count_up, exp, helper, share, wait_for
from qworkbench.kernels.tiles import TILE

PROJECTIONS = ("q", "k", "v", "o", "gate", "up", "down")
GAINS = ("attention_gain", "mlp_gain", "q_gain", "k_gain")
# Addresses: of each projection's MATRIX, each norm's gain (0 for none), and the block's cache.
BLOCK = np.dtype([(name, np.int64) for name in (*PROJECTIONS, *GAINS, "keys", "values")])

SIZES = ("depth", "width", "heads", "kv_heads", "head_size", "hidden", "capacity", "position", "parts", "scratch_bytes")
# Addresses of float32 vectors that phases hand on. `output` is that of o or down, on its way to the stream.
VECTORS = ("stream", "q", "k", "v", "attended", "gate", "up", "output", "logits")
STEP = np.dtype(
    [(name, np.int64) for name in (*SIZES, *VECTORS, "counters", "blocks", "last_gain", "head", "cos", "sin")]
    + [("epsilon", np.float32), ("scaling", np.float32)]
)
# The two counters are this many bytes apart, so that they never share a cache line.
DONE = 128
PHASES = 5


def decode_token(step_address: int) -> None:
    """`stream` holds the token's embedding. Afterwards `logits` has its logits, and the cache its keys and values."""
    step = array_at(step_address, 1, STEP)[0]
    blocks = array_at(step.blocks, step.depth, BLOCK)
    scratch = np.empty(step.scratch_bytes, np.uint8)
    normed = np.empty(step.width, np.float32)
    turned, scores = np.empty(step.head_size, np.float32), np.empty(step.position + 1, np.float32)
    stream = _floats(step.stream, step.width, 0)
    attended, gated = _floats(step.attended, step.heads * step.head_size, 0), _floats(step.gate, step.hidden, 0)
    while True:
        task = count_up(step.counters)
        phase, part = task // step.parts, task % step.parts
        if phase > PHASES * step.depth:
            break
        wait_for(step.counters + DONE, phase * step.parts)
        block = blocks[min(phase // PHASES, step.depth - 1)]
        if phase == PHASES * step.depth:
            _norm(stream, step.last_gain, step.epsilon, normed)
            _project(step.head, normed, step.logits, part, step.parts, scratch)
        elif phase % PHASES == 0:
            _norm(stream, block.attention_gain, step.epsilon, normed)
            _project(block.q, normed, step.q, part, step.parts, scratch)
            _project(block.k, normed, step.k, part, step.parts, scratch)
            _project(block.v, normed, step.v, part, step.parts, scratch)
        elif phase % PHASES == 1:
            first, last = share(step.heads, 1, part, step.parts)
            for head in range(first, last):
                _attend(step, block, head, turned, scores)
        elif phase % PHASES == 2:
            _add(stream, step.output, _project(block.o, attended, step.output, part, step.parts, scratch))
        elif phase % PHASES == 3:
            _norm(stream, block.mlp_gain, step.epsilon, normed)
            _project(block.gate, normed, step.gate, part, step.parts, scratch)
            _gate(step, _project(block.up, normed, step.up, part, step.parts, scratch))
        else:
            _add(stream, step.output, _project(block.down, gated, step.output, part, step.parts, scratch))
        count_up(step.counters + DONE)


@helper
def _floats(address: int, count: int, start: int) -> np.ndarray:
    return array_at(address + 4 * start, count, np.float32)


@helper
def _project(address: int, x: np.ndarray, y: int, part: int, parts: int, scratch: np.ndarray) -> tuple[int, int]:
    """This part's outputs of a linear layer. Returns where they start, and how many they are."""
    matrix = array_at(address, 1, MATRIX)[0]
    first, last = share(matrix.outputs, TILE, part, parts)
    call_kernel(matrix.kernel, address, x.ctypes.data, 1, y, first, last, scratch.ctypes.data)
    if matrix.bias:
        _add(_floats(y, matrix.outputs, 0), matrix.bias, (first, last - first))
    return first, last - first


@helper
def _add(total: np.ndarray, address: int, span: tuple[int, int]) -> None:
    start, count = span
    own, added = total[start : start + count], _floats(address, count, start)
    for i in range(count):
        own[i] += added[i]


@helper
def _norm(x: np.ndarray, gain_address: int, epsilon: float, out: np.ndarray) -> None:
    gain = _floats(gain_address, len(x), 0)
    factor = np.float32(1) / np.sqrt(_dot(x, x) / np.float32(len(x)) + epsilon)
    for i in range(len(x)):
        out[i] = x[i] * factor * gain[i]


@helper
def _dot(a: np.ndarray, b: np.ndarray) -> np.float32:
    total = np.float32(0)
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@helper
def _gate(step: Any, span: tuple[int, int]) -> None:
    """gate = silu(gate) × up"""
    start, count = span
    gate, up = _floats(step.gate, count, start), _floats(step.up, count, start)
    for i in range(count):
        gate[i] = gate[i] / (np.float32(1) + exp(-gate[i])) * up[i]


@helper
def _attend(step: Any, block: Any, head: int, turned: np.ndarray, scores: np.ndarray) -> None:
    size, position = step.head_size, step.position
    kv_head = head // (step.heads // step.kv_heads)
    keys = array_at(block.keys, (step.kv_heads, step.capacity, size), np.float32)[kv_head]
    values = array_at(block.values, (step.kv_heads, step.capacity, size), np.float32)[kv_head]

    # Heads that share a key each store it, and they store the same numbers.
    _turn(step, _floats(step.k, size, kv_head * size), block.k_gain, turned)
    value = _floats(step.v, size, kv_head * size)
    for i in range(size):
        keys[position, i], values[position, i] = turned[i], value[i]

    _turn(step, _floats(step.q, size, head * size), block.q_gain, turned)
    top = np.float32(-np.inf)
    for t in range(position + 1):
        scores[t] = _dot(turned, keys[t]) * step.scaling
        top = max(top, scores[t])
    total = np.float32(0)
    for t in range(position + 1):
        scores[t] = exp(scores[t] - top)
        total += scores[t]

    out = _floats(step.attended, size, head * size)
    out[:] = 0
    for t in range(position + 1):
        weight = scores[t] / total
        for i in range(size):
            out[i] += weight * values[t, i]


@helper
def _turn(step: Any, x: np.ndarray, gain: int, out: np.ndarray) -> None:
    """One head's query or key: its norm, if it has one, and then rope."""
    size, half = len(x), len(x) // 2
    if gain:
        _norm(x, gain, step.epsilon, out)
        x = out
    cos, sin = _floats(step.cos, size, step.position * size), _floats(step.sin, size, step.position * size)
    for i in range(half):
        a, b = x[i], x[half + i]
        out[i], out[half + i] = a * cos[i] - b * sin[i], b * cos[i] + a * sin[i]
