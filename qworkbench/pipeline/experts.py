"""Quantize a block's routed experts, each on the tokens that its router sends it.

The original sends them other tokens, so there is no output of its to aim at: an expert imitates its own float self.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qworkbench.core.errors import some
from qworkbench.hardware.process_group import process_group
from qworkbench.methods.common.hessian import HessianSum
from qworkbench.models.hooks import rows, watching
from qworkbench.models.structure.blocks import LinearGroup
from qworkbench.planning.memory import HESSIAN_BYTES

# With fewer tokens than this for each of its inputs, a solver would fit an expert to chance.
LEAST_TOKENS_PER_INPUT = 0.25


def hessians(
    linear_groups: Sequence[LinearGroup], block: nn.Module, run_all: Callable[[], None]
) -> Iterator[tuple[LinearGroup, Tensor | None, int]]:
    """Each stage with its Hessian, which is None if it is starved, and the number of tokens that it saw."""
    at_once = max(
        1, HESSIAN_BYTES // (4 * max((linear_group.layers[0].inputs for linear_group in linear_groups), default=1) ** 2)
    )
    for start in range(0, len(linear_groups), at_once):
        yield from _one_pass(linear_groups[start : start + at_once], block, run_all)


def starved_notice(path: str, tokens: dict[str, int]) -> str:
    """`tokens` is by expert."""
    listed = some([f"{name.rpartition('.')[2]} ({count})" for name, count in tokens.items()], 256)
    return (
        f"In {path}, these experts saw too few tokens, and were rounded to nearest: {listed}. "
        "Calibrate on more text, and on more kinds of it."
    )


def _one_pass(
    linear_groups: Sequence[LinearGroup], block: nn.Module, run_all: Callable[[], None]
) -> Iterator[tuple[LinearGroup, Tensor | None, int]]:
    device = next(block.parameters()).device
    sums = {
        linear_group.layers[0].projection: HessianSum(linear_group.layers[0].inputs, device)
        for linear_group in linear_groups
    }
    counts = dict.fromkeys(sums, 0)

    def observe(name: str, given: Tensor, output: Any) -> None:
        X = rows(given)
        sums[name].add(X)
        counts[name] += int(X.any(1).sum())  # some families send every token, and zero those that were not chosen

    with watching({name: block.get_submodule(name) for name in sums}, observe):
        run_all()
    for linear_group, tokens in zip(
        linear_groups, process_group().sum(torch.tensor([*counts.values()])).tolist(), strict=True
    ):
        H = sums.pop(linear_group.layers[0].projection).total()
        yield linear_group, process_group().sum(H) if tokens >= LEAST_TOKENS_PER_INPUT * len(H) else None, tokens
