"""Split the solving of a layer between processes. Its rows are solved independently, so each takes some."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from qworkbench.grids import QuantizedWeight
from qworkbench.hardware.process_group import process_group


def by_rows(W: Tensor, solve: Callable[[Tensor, slice], QuantizedWeight]) -> QuantizedWeight:
    """`solve` is given some of W's rows, and where they are. Every process gets the whole answer."""
    if process_group().size == 1:
        return solve(W, slice(None))
    size = min(process_group().size, len(W))
    shards = [slice(*bounds) for bounds in pairwise(len(W) * rank // size for rank in range(size + 1))]
    ours = shards[process_group().rank % size]
    own = solve(W[ours], ours)
    # For another process's shard, our own rows only give the shape.
    alike = (own.rows(torch.arange(len(W[shard]), device=W.device) % len(own.codes)) for shard in shards)
    return QuantizedWeight.stacked([_from_rank(weight, rank) for rank, weight in enumerate(alike)])


def _from_rank(weight: QuantizedWeight, rank: int) -> QuantizedWeight:
    def theirs(tensor: Tensor) -> Tensor:  # as bytes, since not every backend knows every dtype
        return process_group().from_member(tensor.contiguous().view(torch.uint8), rank).view(tensor.dtype)

    return QuantizedWeight(theirs(weight.codes), weight.qparams.mapped(theirs))
