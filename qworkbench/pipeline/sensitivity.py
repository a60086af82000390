"""Estimate, from one backward pass, the KL that each quantized layer would cause by itself.

Near the original, KL is half a quadratic form in the errors δ at a layer's output. `gradients.trace_back` gives
gradients D whose covariance is that form, so a window's KL is about ½ (Σ D δ)², summed over tokens and outputs.

That is one noisy number for each window. But each output's row is rounded by itself, so products of different
outputs' errors average to nothing, and we square each output's sum instead. Squaring each token's would not do:
tokens share the rounded weights, and attention adds their errors up.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from qworkbench.core.progress import OnProgress
from qworkbench.layers.embeddings import Lookup, PackedHead
from qworkbench.methods.common.gradients import trace_back
from qworkbench.models.finite import finite
from qworkbench.models.hooks import first, rows
from qworkbench.models.images import ids_of
from qworkbench.models.loaded import shared_copy
from qworkbench.models.structure.bases import Bases
from qworkbench.models.structure.experts import is_expert


@torch.inference_mode(False)
def estimate_sensitivity(
    original: PreTrainedModel,
    variant: PreTrainedModel,
    bases: Bases,
    names: Collection[str],
    windows: Sequence[Sequence[int]],
    report: OnProgress,
    *,
    blocks: Collection[str] = (),
    corrected: bool = False,
    tables: PreTrainedModel | None = None,
) -> dict[str, float]:
    """For each layer in `names`, and each of `blocks` as a whole: its layers may cancel each other's errors.

    If later layers will be `corrected` for these errors, the part that is the same for every token is left out.
    That is the mean error, and the first token's, at which attention looks from everywhere. Both are easy to cancel.
    An expert's mean error is not, since only some tokens have it.
    `tables` is the original with its embeddings or head quantized, if those are wanted too.
    """
    rounded, device = shared_copy(original), original.device
    for name in names:
        rounded.set_submodule(name, bases.in_original_terms(name, variant))
    ends = {name: m for name, m in tables.named_modules() if isinstance(m, Lookup | PackedHead)} if tables else {}
    ends = {name: module for name, module in ends.items() if not name.endswith(".table")}
    for name, module in ends.items():
        rounded.set_submodule(name, module)
    sums = {name: torch.zeros((), device=device, dtype=torch.float32) for name in (*names, *blocks, *ends)}

    def compare(name: str, number: int, args: Any, kwargs: Any, output: Any) -> None:
        with torch.no_grad():
            exact = rows(first(output))
            error = rows(first(rounded.get_submodule(name)(*args, **kwargs))).to(exact.device) - exact
            # No layer comes after the head.
            if corrected and not isinstance(ends.get(name), PackedHead) and not is_expert(name):
                error[0] = 0
                error[1:] -= error[1:].mean(0)

        def record(gradient: Tensor) -> None:
            sums[name] += (rows(gradient) * error).sum(0).square().sum().to(device)

        first(output).requires_grad_().register_hook(record)

    trace_back(original, [ids_of(window, device) for window in windows], 0, sums, compare, report)
    tokens = sum(map(len, windows))
    return {name: float(finite(total, f"The gradient at {name}")) / (2 * tokens) for name, total in sums.items()}
