"""Split the solving of a layer between the members of a team. Its rows are solved independently, so each takes some."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from qworkbench.grids.common.qparams import QuantizedWeight
from qworkbench.hardware.process_group import process_group


def by_rows(count: int, solve: Callable[[slice], QuantizedWeight]) -> QuantizedWeight:
    """`solve` is given some of the `count` rows. Every member gets the whole answer."""
    size = min(process_group().size, count)
    if process_group().size == 1:
        return solve(slice(None))
    shares = [slice(*ends) for ends in pairwise(count * rank // size for rank in range(size + 1))]
    own = solve(shares[process_group().rank % size])
    parts = []
    for rank, share in enumerate(shares):
        rows = torch.arange(share.stop - share.start, device=own.codes.device) % len(own.codes)
        parts.append(_from_member(own.rows(rows), rank))  # the others' rows only give the shape
    return QuantizedWeight.stacked(parts)


def _from_member(weight: QuantizedWeight, rank: int) -> QuantizedWeight:
    def theirs(tensor: Tensor) -> Tensor:  # as bytes, since not every backend knows every dtype
        return process_group().from_member(tensor.contiguous().view(torch.uint8), rank).view(tensor.dtype)

    return QuantizedWeight(theirs(weight.codes), weight.qparams.mapped(theirs))
