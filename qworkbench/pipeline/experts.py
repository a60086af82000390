"""Quantize a block's routed experts, each on the tokens that its router sends it.

The original sends them other tokens, so there is no output of its to aim at: an expert imitates its own float self.
"""

from collections.abc import Callable, Iterator, Sequence

from torch import Tensor, nn

from qworkbench.core.errors import some
from qworkbench.models.structure.blocks import LinearGroup
from qworkbench.pipeline.input_sums import sum_inputs
from qworkbench.planning.memory import HESSIAN_BYTES

# With fewer tokens than this for each of its inputs, a solver would fit an expert to chance.
LEAST_TOKENS_PER_INPUT = 0.25


def hessians(
    groups: Sequence[LinearGroup], block: nn.Module, run_all: Callable[[], None], needed: bool
) -> Iterator[tuple[LinearGroup, Tensor | None, int]]:
    """Each linear group with its Hessian, if that is `needed` and it is not starved, and the tokens that it saw."""
    at_once = max(1, HESSIAN_BYTES // (4 * max((group.layers[0].inputs for group in groups), default=1) ** 2))
    for some_groups in (groups[start : start + at_once] for start in range(0, len(groups), at_once)):
        sums = sum_inputs(block, some_groups, run_all, with_hessians=True) if needed else {}
        for group in some_groups:
            H, tokens = (found.H, found.tokens) if (found := sums.pop(group, None)) else (None, 0)
            yield group, H if tokens >= LEAST_TOKENS_PER_INPUT * group.layers[0].inputs else None, tokens


def starved_notice(path: str, tokens: dict[str, int]) -> str:
    """`tokens` is by expert."""
    listed = some([f"{name.rpartition('.')[2]} ({count})" for name, count in tokens.items()], 256)
    return (
        f"In {path}, these experts saw too few tokens, and were rounded to nearest: {listed}. "
        "Calibrate on more text, and on more kinds of it."
    )
