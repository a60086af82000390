"""Write down a model's operations once, for `step` to run."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from qworkbench.hardware import jit, threads
from qworkbench.kernels.cpu import step
from qworkbench.kernels.cpu.attention import QUERIES, product_kernel
from qworkbench.kernels.cpu.kernels import Packed, block_bytes, rounding_kernel
from qworkbench.kernels.cpu.primitives import compile_worker
from qworkbench.kernels.cpu.products import describe, kernel_for, kind_of
from qworkbench.kernels.tiles import TILE, Tiles

MOST_ROWS = 96  # in one run. Any more would gain little, and their inputs would fall out of the cache


class Linear(NamedTuple):
    weight: Tiles | Tensor
    bias: Tensor | None = None

    @property
    def outputs(self) -> int:
        return self.weight.layout.outputs if isinstance(self.weight, Tiles) else len(self.weight)


@dataclass(frozen=True)
class Rows:
    """A tensor of float32. `span` has its first row and how many are in use, and may change between runs."""

    array: np.ndarray
    width: int
    span: np.ndarray

    def within(self, span: np.ndarray) -> "Rows":
        return Rows(self.array, self.width, span)


class Routing(NamedTuple):
    """inputs: a row for each choice of an expert, sorted by expert. spans: each expert's share of those."""

    inputs: Rows
    spans: np.ndarray
    tables: np.ndarray
    chosen: int


class Program:
    """Each method adds operations, and returns the tensor that they write. Tensors of one name share their memory."""

    def __init__(self, heads: int, kv_heads: int, head_size: int) -> None:
        self._processor = jit.this_processor()
        self._step = np.zeros((), step.STEP)
        # Each row of a panel keeps a sum or two in registers, and AVX-512 has the most of those.
        self._tallest = 8 if "avx512bw" in self._processor.features else 4
        self._ops: list[tuple[Any, ...]] = []
        self._starts: list[int] = []
        self._shared_by: Any = None  # what the threads share in the phase being written
        self._kept: list[object] = []  # all that the records point to
        self._arrays: dict[Any, np.ndarray] = {}
        self._kernels: dict[Any, np.ndarray] = {}  # for each kind of weight, by the number of rows
        self._compiled = 0  # up to this many rows
        self._choices: dict[int, np.ndarray] = {}  # the span of all choices of experts, by how many a token makes

        self.tokens, self.wanted = np.zeros(2, np.int64), np.zeros(2, np.int64)  # spans
        self._rows, self._wanted_rows = np.zeros((MOST_ROWS, 2), np.int64), np.zeros(MOST_ROWS, np.int64)
        self._counters = np.zeros(2 * step.DONE, np.uint8)
        kernels = [product_kernel(count, head_size, self._processor).address for count in range(1, QUERIES + 1)]
        self._attention_kernels = np.array(kernels, np.int64)
        self._set(heads=heads, kv_heads=kv_heads, head_size=head_size, tallest=self._tallest)
        self._set(rows=self._rows.ctypes.data, counters=self._counters.ctypes.data)

    def tensor(self, name: str, width: int, span: np.ndarray, rows: int = MOST_ROWS) -> Rows:
        # A kernel writes whole tiles. One more keeps rows from being a power of two apart, which a cache dislikes.
        return Rows(self._array(name, (rows, width + -width % TILE + TILE), np.float32), width, span)

    def norm(self, name: str, x: Rows, gain: Tensor, epsilon: float) -> Rows:
        """Each run of as many channels as the gain has is normed by itself."""
        y = self._like(name, x, x.width)
        self._emit(step.NORM, x, y, width=len(gain), count=x.width // len(gain), table=gain, constant=epsilon)
        return y

    def add(self, total: Rows, x: Rows, factor: float = 1, gate: Rows | None = None) -> None:
        """total += factor × sigmoid(gate) × x"""
        gating: dict[str, Any] = {"table": gate.array, "count": gate.array.strides[0]} if gate else {}
        self._emit(step.ADD, x, total, factor=factor, **gating)

    def rope(self, x: Rows, turns: np.ndarray) -> None:
        """turns: for each row, the cosines and then the sines. They may cover only the start of each head."""
        self._emit(step.ROPE, x, x, width=turns.shape[1], count=x.width // int(self._step["head_size"]), table=turns)

    def attention(self, block: int, q: Rows, k: Rows, v: Rows, scaling: float, window: int | None, cap: float) -> Rows:
        y, kernels = self._like("attended", q, q.width), self._attention_kernels.ctypes.data
        self._emit(step.STORE, k, v, count=block)
        self._emit(step.ATTEND, q, y, count=block, width=window or 2**62, kernels=kernels, factor=scaling, constant=cap)
        return y

    def project(self, x: Rows, **layers: Linear) -> list[Rows]:
        return self._project(x, x.span[None], {name: [layer] for name, layer in layers.items()})

    def gated_mlp(
        self, name: str, x: Rows, activation: int, mlps: Sequence[Sequence[Linear]], spans: np.ndarray | None = None
    ) -> Rows:
        """mlps: each a gate, an up and a down. If they are experts, `spans` has the rows of each."""
        spans, (gates, ups, downs) = x.span[None] if spans is None else spans, zip(*mlps, strict=True)
        gate, up = self._project(x, spans, {"gate": gates, "up": ups})
        self._emit(activation, up, gate)
        return self._project(gate, spans, {name: downs})[0]

    def route(self, x: Rows, router: Linear, chosen: int, normalized: bool) -> Routing:
        (logits,), most = self.project(x, router=router), MOST_ROWS * chosen
        sources, places = (self._array(name, (most,), np.int64) for name in ("sources", "places"))
        tables = np.array([each.ctypes.data for each in (sources, places, self._array("weights", (most,), np.float32))])
        spans = self._array("spans", (router.outputs, 2), np.int64)
        self._emit(step.ROUTE, logits, Rows(spans, logits.width, x.span), count=chosen, table=tables, factor=normalized)
        inputs = self.tensor("routed", x.width, self._choices.setdefault(chosen, np.zeros(2, np.int64)), most)
        self._emit(step.GATHER, x, inputs, table=sources)
        return Routing(inputs, spans, tables, chosen)

    def combine(self, outputs: Rows, routing: Routing) -> Rows:
        """For each token, the weighted sum of what its experts gave."""
        y = self.tensor("combined", outputs.width, self.tokens)
        self._emit(step.COMBINE, outputs, y, count=routing.chosen, table=routing.tables)
        return y

    def select_wanted(self, x: Rows) -> Rows:
        y = self.tensor("wanted", x.width, self.wanted)
        self._emit(step.GATHER, x, y, table=self._wanted_rows)
        return y

    def finish(self) -> None:
        self._kept += [ops := np.array(self._ops, step.OP), starts := np.array([*self._starts, len(ops)], np.int64)]
        self._set(ops=ops.ctypes.data, starts=starts.ctypes.data, phases=len(self._starts))

    def run(self, rows: Sequence[tuple[int, int]], wanted: Sequence[int], parts: int) -> None:
        """rows: each token's position, and the address of its sequence's table of pages. wanted: which need logits."""
        self._compile(min(len(rows), self._tallest))
        self.tokens[1], self.wanted[1] = len(rows), len(wanted)
        self._rows[: len(rows)], self._wanted_rows[: len(wanted)] = rows, wanted
        for chosen, span in self._choices.items():
            span[1] = chosen * len(rows)
        self._set(parts=parts, longest=max(rows)[0] + 1)
        self._counters[:] = 0
        threads.run(_worker(), self._step.ctypes.data, parts)

    def _compile(self, rows: int) -> None:
        """A panel's height is a power of two, and its kernel is made when a batch first needs it."""
        for count in range(self._compiled + 1, rows + 1):
            for kind, kernels in self._kernels.items():
                kernels[count] = kernel_for(kind, 2 ** (count - 1).bit_length(), self._processor).address
            self._compiled = count

    def _project(self, x: Rows, spans: np.ndarray, layers: dict[str, Sequence[Linear]]) -> list[Rows]:
        """Each name has a layer for each span."""
        kinds = {id(layer): kind_of(layer.weight) for each in layers.values() for layer in each}
        blocks = sorted({kind.block for kind in kinds.values() if isinstance(kind, Packed)})
        rounded = {block: self._round(x, block) for block in blocks}
        self._shared_by = None  # an output needs all of a row's inputs, so this is a new phase in any case
        outputs = [self._like(name, x, each[0].outputs) for name, each in layers.items()]
        for y, each in zip(outputs, layers.values(), strict=True):
            for span, layer in zip(spans, each, strict=True):
                kind, matrix = kinds[id(layer)], describe(*layer)
                kernels = self._kernels.setdefault(kind, np.zeros(self._tallest + 1, np.int64)).ctypes.data
                self._kept.append(layer)
                source = rounded[kind.block] if isinstance(kind, Packed) else x
                self._emit(step.PROJECT, source, y.within(span), count=source is not x, table=matrix, kernels=kernels)
        return outputs

    def _round(self, x: Rows, block: int) -> Rows:
        # A panel may read rows beyond the last, whose results are dropped.
        shape = ((len(x.array) + 1) * (x.width // block) + self._tallest, block_bytes(block))
        y = Rows(self._array("rounded", shape, np.uint8), x.width, x.span)
        self._emit(step.ROUND, x, y, kernels=rounding_kernel(block, self._processor).address)
        return y

    def _emit(self, kind: int, x: Rows, y: Rows, table: np.ndarray | Tensor | None = None, **fields: float) -> None:
        """A new phase begins wherever threads share the work in a new way, and so need each other's results."""
        columns = step.PROJECT <= kind < step.ATTEND
        shared_by = ("rows", id(y.span)) if kind < step.PROJECT else "columns" if columns else kind
        if shared_by != self._shared_by:
            self._starts.append(len(self._ops))
            self._shared_by = shared_by
        self._kept += [table, y.span]
        at_table = 0 if table is None else table.data_ptr() if isinstance(table, Tensor) else table.ctypes.data
        op = {
            "kind": kind,
            "span": y.span.ctypes.data,
            "whole": x.span.ctypes.data,
            "width": y.width,
            "table": at_table,
        }
        op |= {"x": x.array.ctypes.data, "x_stride": x.array.strides[0]}
        op |= {"y": y.array.ctypes.data, "y_stride": y.array.strides[0]}
        self._ops.append(tuple({**op, **fields}.get(name, 0) for name in step.OP.names or ()))

    def _like(self, name: str, x: Rows, width: int) -> Rows:
        return self.tensor(name, width, x.span, len(x.array))

    def _array(self, name: str, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        if (name, shape) not in self._arrays:
            self._arrays[name, shape] = aligned_zeros(shape, dtype)
        return self._arrays[name, shape]

    def _set(self, **fields: int) -> None:
        for name, value in fields.items():
            self._step[name] = value


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """It starts on a cache line. The system gives it memory only where it is written to."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    room = np.zeros(size + 64, np.uint8)
    return room[-room.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


@cache
def _worker() -> Any:
    return compile_worker(step.run_program)
