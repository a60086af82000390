"""Where a layer's input can be scaled for free: the division is folded into the norm or layer that produces it.

Which folds keep a model's function depends on its family. Gemma's norms multiply by 1 + w, GELU does not
commute with scaling, and Phi-3 fuses q, k and v. So no fold is taken on trust: each likely one is tried
with random scales, and kept only if the block's output stays the same.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.func import functional_call

from qworkbench.models.structure.blocks import Block, LinearGroup


@dataclass(frozen=True, eq=False)
class Fold:
    """Input channel j of `linear_group` is proportional to output `rows[j]` of `producer`, a module of the block.

    gain_offset: for a norm, what it adds to its weight to get its gain. None for a linear layer.
    is_value: whether the producer's rows are the attention's values.
    """

    linear_group: LinearGroup
    producer: str
    rows: Tensor
    gain_offset: float | None = None
    is_value: bool = False

    def share(self, values: Tensor) -> Tensor:
        """Give the channels that come from one row one value: under grouped-query attention, several do."""
        by_row = values.new_zeros(int(self.rows.max()) + 1)
        return by_row.scatter_reduce(0, self.rows, values, "mean", include_self=False)[self.rows]


def gain_offset(norm: nn.Module) -> float:
    """1 for a norm that multiplies by 1 + w, and 0 for one that multiplies by w."""
    zeroed = {name: torch.zeros_like(parameter) for name, parameter in norm.named_parameters()}
    ramp = torch.arange(len(zeroed["weight"])).to(zeroed["weight"])[None, None]
    return 1.0 if functional_call(norm, zeroed, ramp).any() else 0.0


def likely_folds(block: Block, module: nn.Module, head_size: int) -> Iterator[Fold]:
    device = next(module.parameters()).device
    for linear_group in block.mixture[:1]:
        norm = str(linear_group.norm)
        yield Fold(
            linear_group,
            norm,
            torch.arange(linear_group.layers[0].inputs, device=device),
            gain_offset(module.get_submodule(norm)),
        )
    for index, linear_group in enumerate(block.linear_groups):
        if block.mixture and linear_group.layers[0] in block.mixture[0].layers:  # a shared expert reads that norm too
            continue
        channels = torch.arange(linear_group.layers[0].inputs, device=device)
        if linear_group.norm:
            yield Fold(linear_group, linear_group.norm, channels, gain_offset(module.get_submodule(linear_group.norm)))
        elif index:
            is_value = linear_group.layers[0].projection.startswith(f"{block.attention}.")
            for layer in reversed(block.linear_groups[index - 1].layers):
                for rows in _row_maps(channels, layer.outputs, head_size if is_value else None):
                    yield Fold(linear_group, layer.projection, rows, is_value=is_value)


def _row_maps(channels: Tensor, outputs: int, head_size: int | None) -> Iterator[Tensor]:
    width = len(channels)
    if head_size is None or width % head_size:
        if outputs >= width:
            yield outputs - width + channels  # the whole layer, or the last part of a fused one
        return
    head, place = channels // head_size, channels % head_size
    # The values are a layer of their own, or follow the queries and as many keys.
    for values in (outputs, (outputs - width) // 2):
        if values > 0 and values % head_size == 0 and width % values == 0:
            yield outputs - values + head // (width // values) * head_size + place
    if outputs == 3 * width:
        yield (3 * head + 2) * head_size + place  # q, k and v take turns, head by head
