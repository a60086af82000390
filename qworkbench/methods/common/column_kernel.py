"""`column_loop.round_in_turn` as one Triton kernel. Outputs do not affect each other, so each program takes a few."""

import torch
import triton
import triton.language as tl

from qworkbench.grids.common.levels import Table
from qworkbench.methods.common.column_loop import BATCH, Batch

OUTPUTS = 32


def round_in_one_launch(batch: Batch) -> None:
    """Nothing here waits for the device."""
    (count, outputs), levels = batch.aims.shape, batch.levels
    read = (tensor.contiguous() for tensor in (batch.columns, batch.scales, batch.zeros, batch.feedback))
    table = levels.levels if isinstance(levels, Table) else None
    with torch.cuda.device_of(batch.aims):
        round_batch[(triton.cdiv(outputs, OUTPUTS),)](
            batch.aims, batch.errors, *read, table, count, outputs, levels.top, BATCH, OUTPUTS, enable_fp_fusion=True
        )


@triton.jit
def round_batch(
    aims, errors, columns, scales, zeros, feedback, table, count, outputs, top,
    BATCH: tl.constexpr, OUTPUTS: tl.constexpr,
):  # fmt: skip
    n, later = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS), tl.arange(0, BATCH)[:, None]
    live = n < outputs
    # The batch's aims stay in registers. Each error is pushed onto the later ones as soon as it is known.
    pending = tl.load(aims + later * outputs + n[None, :], (later < count) & live[None, :], 0.0)
    for j in range(count):
        place = j * outputs + n
        scale = tl.load(scales + place, live, 1.0)
        x = tl.div_rn(tl.sum(tl.where(later == j, pending, 0.0), 0), scale)
        if table is None:
            zero = tl.load(zeros + place, live, 0.0)
            # Floats from 2²³ on are 1 apart, so the addition rounds, with ties to even as in torch.
            level = (tl.minimum(tl.maximum(x + zero, 0.0), top) + 8388608.0) - 8388608.0 - zero
        else:
            level = _nearest(x, table, top)
        error = tl.load(columns + place, live, 0.0) - level * scale
        tl.store(aims + place, level, live)
        tl.store(errors + place, error, live)
        pending += tl.load(feedback + later * count + j, (later > j) & (later < count), 0.0) * error[None, :]


@triton.jit
def _nearest(x, table, top):
    """A binary search, of up to 256 levels, for the last one whose midpoint with the one below is under x."""
    code = tl.zeros(x.shape, tl.int32)
    for bit in tl.static_range(8):
        tried = tl.minimum(code + (128 >> bit), top)
        code = tl.where((tl.load(table + tried - 1) + tl.load(table + tried)) * 0.5 < x, tried, code)
    return tl.load(table + code)
