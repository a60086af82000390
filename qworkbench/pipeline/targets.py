"""What the corrected method aims each linear group at, taken from the original model's run of the block.

The method needs G = (Y − X Wᵀ)ᵀ X, for the linear group's input X in the quantized model and a target Y.

- For most linear groups Y is the original's output, X° Wᵀ. Then G = W (X° − X)ᵀ X.
- A linear group that writes into the residual stream h can do more. With Y = h°(after it) − h(before it), it
  aims to put the stream back where the original has it, and so cancels all the drift so far.
"""

from typing import Any

import torch
from torch import Tensor, nn

from qworkbench.hardware.process_group import process_group
from qworkbench.models.hooks import watching
from qworkbench.models.structure.blocks import Block, LinearGroup
from qworkbench.models.structure.catcher import Call


def original_run(
    block: Block, module: nn.Module, call: Call, stream: Tensor
) -> tuple[dict[LinearGroup, Tensor], Tensor]:
    """For one batch: each group's reference (h° after it if it writes there, else X°), and the block's output."""
    groups = {group.layers[0].projection: group for group in block.linear_groups}
    references: dict[LinearGroup, Tensor] = {}
    running = stream

    def observe(name: str, given: Tensor, output: Any) -> None:
        nonlocal running
        if groups[name].writes_stream:
            running = running + output.view_as(running)
        references[groups[name]] = running if groups[name].writes_stream else given

    with watching({name: module.get_submodule(name) for name in groups}, observe):
        output = call(module, stream)
    # With writers, `running` is the output already. Using it keeps one copy in place of two.
    return references, output if running is stream or block.routed else running


class CrossTerm:
    """Sums, batch by batch, what G needs."""

    def __init__(self, group: LinearGroup, bias: Tensor | None, device: torch.device) -> None:
        layer = group.layers[0]
        self._writes_stream = group.writes_stream
        self._bias = bias
        outputs = layer.outputs if group.writes_stream else layer.inputs
        self._sum = torch.zeros(outputs, layer.inputs, device=device, dtype=torch.float32)

    def add(self, X: Tensor, gap: Tensor, roots: Tensor | None) -> None:
        """`gap` is h° after the linear group less h before it, if it writes there, and otherwise X° − X.

        If tokens are weighted, `roots` has the square roots of their weights, and X carries those already.
        """
        if self._writes_stream and self._bias is not None:
            gap = gap - self._bias
        self._sum.addmm_((gap if roots is None else gap * roots).T, X)

    def all_reduce(self) -> None:
        """Add what the other processes have summed."""
        self._sum = process_group().sum(self._sum)

    def total(self, W: Tensor, H: Tensor) -> Tensor:
        return self._sum - W @ H if self._writes_stream else W @ self._sum
