"""Split a model's experts, if it computes the same afterwards."""

from types import MethodType
from typing import Any

import torch
from transformers import PreTrainedModel

from qworkbench.models.experts import join_experts, split_experts, stacks_of
from qworkbench.models.loaded import shared_copy
from qworkbench.models.shell import Shell


@torch.no_grad()
def with_split_experts(model: PreTrainedModel) -> PreTrainedModel:
    """A family that uses its 3-D parameters in some other way keeps them, and a plan then names them."""
    if not any(map(stacks_of, model.modules())):
        return model
    shell = Shell(model)
    index = next((i for i, block in enumerate(shell.blocks) if any(map(stacks_of, block.modules()))), 0)
    stream, calls = shell.enter(torch.arange(4)[None])
    expected = calls[index](shell.blocks[index], stream).float()
    split_in_place(shell.model)
    try:
        found = calls[index](shell.blocks[index], stream).float()
    except (TypeError, AttributeError, RuntimeError):
        return model
    return model if (found - expected).norm() > 0.03 * (expected - stream).norm() else shell.model


def split_in_place(model: PreTrainedModel) -> None:
    split_experts(model)
    model.save_pretrained = MethodType(_save_joined, model)


def _save_joined(model: PreTrainedModel, *args: Any, **options: Any) -> Any:
    """transformers would not find the experts under the names that they have here."""
    model = shared_copy(model)
    join_experts(model)
    return type(model).save_pretrained(model, *args, **options)
