"""`group_search.tried_plainly` for the CPU, on grids with a code for each weight. Each lane has a group of its own."""

from functools import cache
from itertools import pairwise

import torch.nn.functional as F
from llvmlite.ir import VectorType
from torch import Tensor

from qworkbench.grids.common.gguf import GgufGrid
from qworkbench.grids.common.groups import Groups
from qworkbench.hardware import jit
from qworkbench.hardware.jit import F32, I64, Compiled, Function, Processor, Value, filled

LANES = 16
FLOATS, BYTES = VectorType(F32, LANES), 4 * LANES


def tried_quickly(groups: Groups, sizes: Tensor, offsets: Tensor, keep_levels: bool) -> tuple[Tensor, Tensor]:
    (size, count), tries, R = groups.x.shape, len(sizes), groups.R
    padded = count + -count % LANES

    def given(tensor: Tensor) -> Tensor:
        return (F.pad(tensor, (0, padded - count)) if padded > count else tensor).float().contiguous()

    read = [*map(given, (groups.x, groups.roots.expand(size, count), groups.basis, sizes, offsets))]
    levels, sums = (read[0].new_empty(rows, tries, padded) for rows in (size * keep_levels, 3))
    feedback = None if R is None else (R / R.diagonal()).float().contiguous()
    tensors = (*read, feedback, levels if keep_levels else None, sums)
    addresses = (0 if each is None else each.data_ptr() for each in tensors)
    _kernel(groups.grid, jit.this_processor()).share(padded, tries, *addresses)
    return levels[..., :count], sums[..., :count]


@cache
def _kernel(grid: GgufGrid, processor: Processor) -> Compiled:
    f, size = Function(1, processor), I64(grid.group_size)
    (job,) = f.arguments
    count, tries, x, roots, basis, sizes, offsets, feedback, levels, sums = (
        f.read(I64, job, 8 * i) for i in range(1, 11)
    )
    own, aims = f.room(4 * grid.group_size * BYTES), f.room(grid.group_size * BYTES)
    with f.shared_loop(job, count, LANES) as lane:

        def at(tensor: Value, row: Value) -> Value:
            return f.along(tensor, f.along(lane, row, count), 4)

        with f.loop(I64(0), size) as j:  # every try reads these, so they are brought together
            places = at(x, j), at(roots, j), at(basis, f.add(j, j)), at(basis, f.along(I64(1), j, 2))
            for index, place in enumerate(places):
                f.write(f.read(FLOATS, place), f.along(own, j, 4 * BYTES), index * BYTES)
        with f.loop(I64(0), tries) as attempt:
            scale, offset = f.read(FLOATS, at(sizes, attempt)), f.read(FLOATS, at(offsets, attempt))
            inverse, totals = f.fdiv(_floats(1), scale), [f.variable(_floats(0)) for _ in range(3)]
            with f.loop(I64(0), size) as j:
                f.write(f.fadd(f.read(FLOATS, f.along(own, j, 4 * BYTES)), offset), f.along(aims, j, BYTES))
            with f.loop(I64(0), size) as j:
                weight, root, *others = (f.read(FLOATS, f.along(own, j, 4 * BYTES), i * BYTES) for i in range(4))
                aim = f.read(FLOATS, f.along(aims, j, BYTES))
                level = _nearest(f, grid, f.fmul(aim, inverse))
                slip = f.fmul(f.multiply_add(f.fneg(level), scale, aim), root)  # entry j of Rᵀe
                for total, other in zip(totals, (slip, *others), strict=True):
                    f.store(f.multiply_add(slip, other, f.load(total)), total)
                with f.if_then(f.icmp_signed("!=", levels, I64(0))):
                    f.write(level, at(levels, f.along(attempt, j, tries)))
                with f.if_then(f.icmp_signed("!=", feedback, I64(0))):
                    error = f.multiply_add(f.fneg(level), scale, f.fadd(weight, offset))
                    with f.loop(f.add(j, I64(1)), size) as k:
                        share, place = f.read(F32, f.along(feedback, f.along(k, j, size), 4)), f.along(aims, k, BYTES)
                        f.write(f.multiply_add(f.splat(share, LANES), error, f.read(FLOATS, place)), place)
            for index, total in enumerate(totals):
                f.write(f.load(total), at(sums, f.along(attempt, tries, index)))
    return Compiled(f)


def _nearest(f: Function, grid: GgufGrid, x: Value) -> Value:
    lowest, highest = map(_floats, grid.bounds)
    if grid.table is None:
        x = f.least(f.select(f.fcmp_ordered(">", x, lowest), x, lowest), highest)
        return f.fsub(f.fadd(x, _floats(1.5 * 2**23)), _floats(1.5 * 2**23))  # floats of this size are 1 apart
    for below, above in pairwise(grid.table.tolist()):
        lowest = f.select(f.fcmp_ordered(">", x, _floats((below + above) / 2)), _floats(above), lowest)
    return lowest


def _floats(value: float) -> Value:
    return filled(F32, value, LANES)
