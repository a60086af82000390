"""Split a model's experts, if it computes the same afterwards."""

from types import MethodType
from typing import Any

import torch
from transformers import PreTrainedModel

from qworkbench.models.loaded import shared_copy
from qworkbench.models.structure.catcher import BlockInputCatcher
from qworkbench.models.structure.experts import join_experts, split_experts, stacks_of


@torch.no_grad()
def with_split_experts(model: PreTrainedModel) -> PreTrainedModel:
    """A family that uses its 3-D parameters in some other way keeps them, and a plan then names them."""
    if not any(map(stacks_of, model.modules())):
        return model
    catcher = BlockInputCatcher(model)
    index = next((i for i, block in enumerate(catcher.blocks) if any(map(stacks_of, block.modules()))), 0)
    stream, calls = catcher.enter(torch.arange(4)[None])
    expected = calls[index](catcher.blocks[index], stream).float()
    split_in_place(catcher.model)
    try:
        found = calls[index](catcher.blocks[index], stream).float()
    except (TypeError, AttributeError, RuntimeError):
        return model
    return model if (found - expected).norm() > 0.03 * (expected - stream).norm() else catcher.model


def split_in_place(model: PreTrainedModel) -> None:
    split_experts(model)
    model.save_pretrained = MethodType(_save_joined, model)


def _save_joined(model: PreTrainedModel, *args: Any, **options: Any) -> Any:
    """transformers would not find the experts under the names that they have here."""
    model = shared_copy(model)
    join_experts(model)
    return type(model).save_pretrained(model, *args, **options)
