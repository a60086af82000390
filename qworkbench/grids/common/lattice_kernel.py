"""`Lattice.nearest_plainly` for the CPU, written out for each lattice. Each lane of a register has a vector of its own.

A point's cost is that of its front half plus that of its back half, and a half takes at most 81 values. So each half is
priced once, and for each back we take the cheapest of the fronts that go with it: one instruction for each point.

No cost is negative, so its bits keep their order as an integer. Its lowest bits give way to the numbers of the halves,
and the least cost then says whose it is. That leaves 9 bits of a cost, so the point found is within 0.4% of the best.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import cache, reduce
from typing import TYPE_CHECKING

import torch
from llvmlite.ir import VectorType
from torch import Tensor

from qworkbench.hardware import jit
from qworkbench.hardware.jit import F32, I32, I64, Compiled, Function, Processor, Value, filled

if TYPE_CHECKING:
    from qworkbench.grids.common.lattice import Lattice

LANES = 8
NUMBER_BITS = 7  # of a half
FLOATS, WHOLES = VectorType(F32, LANES), VectorType(I32, LANES)
Weights = list[tuple[Value, Value]]  # each with its importance


def nearest_quickly(lattice: "Lattice", x: Tensor, importance: Tensor) -> Tensor:
    count = len(x) + -len(x) % LANES
    given, codes = x.new_zeros(2, lattice.dim, count, dtype=torch.float32), x.new_empty(count, dtype=torch.int32)
    given[0, :, : len(x)], given[1, :, : len(x)] = x.T, importance.T
    addresses = (tensor.data_ptr() for tensor in (given, codes, lattice.vectors, _halves(lattice)[1]))
    _kernel(lattice, jit.this_processor()).share(count, *addresses)
    return codes[: len(x)]


@cache
def _halves(lattice: "Lattice") -> tuple[list[tuple[float, ...]], Tensor]:
    """Every half, and a table from the numbers of a back and a front to their point's index."""
    halves, numbers = lattice.vectors.view(2 * len(lattice.vectors), -1).unique(dim=0, return_inverse=True)
    indices = numbers.new_zeros(2**NUMBER_BITS, 2**NUMBER_BITS)
    indices[numbers[1::2], numbers[::2]] = torch.arange(len(lattice.vectors)).to(numbers)
    return [*map(tuple, halves.tolist())], indices.int()


@cache
def _kernel(lattice: "Lattice", processor: Processor) -> Compiled:
    f = Function(1, processor)
    (job,), width = f.arguments, lattice.vectors.shape[1]
    count, given, codes, points, indices = (f.read(I64, job, 8 * field) for field in range(1, 6))
    with f.shared_loop(job, count, LANES) as lane:
        rows = [f.read(FLOATS, f.along(given, f.along(lane, count, i), 4)) for i in range(2 * lattice.dim)]
        weights = list(zip(rows[: lattice.dim], rows[lattice.dim :], strict=True))
        best = [_least_costs(f, lattice, weights[first : first + width]) for first in range(0, lattice.dim, width)]
        f.write(_code(f, lattice, weights, best, points, indices), f.along(codes, lane, 4))
    return Compiled(f)


def _pricing(f: Function, weights: Weights) -> Callable[[tuple[float, ...]], tuple[Value, Value]]:
    """From the levels of the first weights, to their cost with their own signs and with the cheapest flipped."""

    @cache
    def error(i: int, level: float) -> Value:
        difference = f.fsub(_size(f, weights[i][0]), filled(F32, level, LANES))
        return f.fmul(f.fmul(difference, difference), weights[i][1])

    @cache
    def price(levels: tuple[float, ...]) -> tuple[Value, Value]:
        near, far = (error(len(levels) - 1, sign * levels[-1]) for sign in (1, -1))
        if len(levels) == 1:
            return near, far
        own, flipped = price(levels[:-1])
        return f.fadd(own, near), f.least(f.fadd(flipped, near), f.fadd(own, far))

    return price


def _least_costs(f: Function, lattice: "Lattice", weights: Weights) -> list[Value]:
    """The least cost of any point with the weights' own signs, and if signs are even, the least with one flipped."""
    halves, half, kinds = _halves(lattice)[0], len(weights) // 2, range(1 + lattice.even)
    front_price, back_price = _pricing(f, weights[:half]), _pricing(f, weights[half:])
    fronts_of = defaultdict(list)
    for point in lattice.vectors.tolist():
        fronts_of[tuple(point[half:])].append(tuple(point[:half]))

    def tagged(cost: Value, tag: Value, bits: int) -> Value:
        return f.or_(f.and_(f.bitcast(cost, WHOLES), _wholes(-(2**bits))), tag)

    @cache
    def front(levels: tuple[float, ...], flips: int) -> Value:
        return tagged(front_price(levels)[flips], _wholes(halves.index(levels)), NUMBER_BITS)

    least = [_wholes(2**31 - 1) for _ in kinds]
    for back, fronts in sorted(fronts_of.items()):
        for front_flips in kinds:
            cheapest = reduce(f.least, (front(levels, front_flips) for levels in fronts))
            tag = f.or_(f.and_(cheapest, _wholes(2**NUMBER_BITS - 1)), _wholes(halves.index(back) << NUMBER_BITS))
            for flips in kinds[front_flips:]:
                cost = f.fadd(f.bitcast(cheapest, FLOATS), back_price(back)[flips - front_flips])
                least[flips] = f.least(least[flips], tagged(cost, tag, 2 * NUMBER_BITS))
    return least


def _code(
    f: Function, lattice: "Lattice", weights: Weights, best: list[list[Value]], points: Value, table: Value
) -> Value:
    """Where the signs have to be even and are not, the part that loses least by it takes its flipped point."""

    def index_of(cost: Value) -> Value:
        return f.gather(I32, table, f.and_(cost, _wholes(4**NUMBER_BITS - 1)), 4)

    minus, width = [f.fcmp_ordered("<", x, filled(F32, 0, LANES)) for x, _ in weights], lattice.vectors.shape[1]
    indices = [index_of(own) for own, *_ in best]
    if lattice.even:
        odd = reduce(f.xor, minus)
        extras = [f.fsub(f.bitcast(flipped, FLOATS), f.bitcast(own, FLOATS)) for own, flipped in best]
        for part, is_cheapest in enumerate(_first_least(f, extras)):
            flips, own = f.and_(odd, is_cheapest), slice(part * width, (part + 1) * width)
            indices[part] = index_of(f.select(flips, *reversed(best[part])))
            levels = (f.gather(F32, points, indices[part], 4 * width, 4 * i) for i in range(width))
            costs = [f.fmul(f.fmul(_size(f, x), cost), v) for (x, cost), v in zip(weights[own], levels, strict=True)]
            chosen = _first_least(f, costs)
            minus[own] = [f.xor(sign, f.and_(flips, it)) for sign, it in zip(minus[own], chosen, strict=True)]
        minus.pop()
    fields = [(index, part * lattice.index_bits) for part, index in enumerate(indices)]
    fields += [(f.zext(sign, WHOLES), lattice.parts * lattice.index_bits + i) for i, sign in enumerate(minus)]
    return reduce(f.or_, (f.shl(field, _wholes(shift)) for field, shift in fields))


def _wholes(value: int) -> Value:
    return filled(I32, value, LANES)


def _size(f: Function, x: Value) -> Value:
    return f.builtin(f"fabs.v{LANES}f32", FLOATS, x)


def _first_least(f: Function, costs: list[Value]) -> list[Value]:
    """For each of the costs, the lanes in which it is the first of the least."""
    least, first = costs[0], _wholes(0)
    for index, cost in enumerate(costs[1:], 1):
        first = f.select(f.fcmp_ordered("<", cost, least), _wholes(index), first)
        least = f.least(cost, least)
    return [f.icmp_signed("==", first, _wholes(index)) for index in range(len(costs))]
