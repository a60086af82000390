"""Sum what several of a block's layers are given, in one pass over the calibration."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qworkbench.hardware.process_group import process_group
from qworkbench.methods.common.hessian import HessianSum
from qworkbench.methods.common.problem import InputSums
from qworkbench.models.hooks import rows, watching
from qworkbench.models.structure.blocks import LinearGroup


def sum_inputs(
    block: nn.Module, groups: Sequence[LinearGroup], run_all: Callable[[], None], with_hessians: bool
) -> dict[LinearGroup, InputSums]:
    device, everyone = next(block.parameters()).device, process_group()
    widths = {group.layers[0].projection: group.layers[0].inputs for group in groups}
    hessians = {name: HessianSum(width, device) for name, width in widths.items() if with_hessians}
    magnitudes = {name: torch.zeros(width, device=device, dtype=torch.float32) for name, width in widths.items()}
    peaks, counts = dict(magnitudes), dict.fromkeys(widths, 0)

    def observe(name: str, given: Tensor, output: Any) -> None:
        if not len(X := rows(given)):
            return
        counts[name] += int(X.any(1).sum())  # some families send every token, and zero those that were not chosen
        magnitudes[name], peaks[name] = magnitudes[name] + X.abs().sum(0), torch.maximum(peaks[name], X.abs().amax(0))
        if with_hessians:
            hessians[name].add(X)

    def total(name: str, tokens: int) -> InputSums:
        H = everyone.sum(hessians.pop(name).total()) if with_hessians else None
        return InputSums(everyone.sum(magnitudes[name]) / max(tokens, 1), everyone.max(peaks[name]), H, tokens)

    with watching({name: block.get_submodule(name) for name in widths}, observe):
        run_all()
    return dict(zip(groups, map(total, widths, everyone.sum(torch.tensor([*counts.values()])).tolist()), strict=True))
