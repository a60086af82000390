"""What a variant may do as it runs, besides multiplying: rotate a layer's input, and round activations.

The rounding is simulated. Values are rounded and go on as floats, so the model loses what it would lose
with integer kernels and a packed cache, and gains neither their speed nor their memory.
"""

import sys
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from qworkbench.core.record import stored
from qworkbench.grids.common.activations import Rounding
from qworkbench.models.structure.basis import Basis

PREFIX = "qworkbench_"


@stored("Preparation")
@dataclass(frozen=True)
class Preparation:
    """What is done to a layer's input; or to an attention's queries, keys and values.

    value_rounding: for values, if it is not that of the keys.
    recent: keys and values stay exact until this many have gathered, and are then rounded together.
    """

    rotation: Basis = Basis()  # noqa: RUF009 (it is frozen)
    rounding: Rounding | None = None
    value_rounding: Rounding | None = None
    recent: int = 0

    def round(self, x: Tensor) -> Tensor:
        return x if self.rounding is None else self.rounding(x)

    def without_rounding(self) -> "Preparation":
        return replace(self, rounding=None, value_rounding=None, recent=0)

    def __deepcopy__(self, memo: object) -> "Preparation":
        return self  # it never changes, so copies of a model can share its matrices


def preparation_of(module: nn.Module) -> Preparation:
    return vars(module).get("preparation", Preparation())


def prepare_input(layer: nn.Module, preparation: Preparation) -> None:
    if preparation != preparation_of(layer):
        if "preparation" not in vars(layer):
            layer.register_forward_pre_hook(_prepared, prepend=True)
        vars(layer)["preparation"] = preparation


def _prepared(layer: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor]:
    preparation = preparation_of(layer)
    return (preparation.round(preparation.rotation.apply(args[0])),)


def route_attention(model: PreTrainedModel) -> None:
    """Send the model's attention through `_attend`, which is where keys are seen after rope."""
    inner = "sdpa" if model.config._attn_implementation == "sdpa" else "eager"
    AttentionInterface.register(PREFIX + inner, partial(_attend, inner))
    AttentionMaskInterface.register(PREFIX + inner, AttentionMaskInterface()[inner])
    model.set_attn_implementation(PREFIX + inner)


def unroute_attention(model: PreTrainedModel) -> None:
    """Undo `route_attention`, and forget what each attention was prepared with."""
    if (name := model.config._attn_implementation).startswith(PREFIX):
        model.set_attn_implementation(name.removeprefix(PREFIX))
    for module in model.modules():
        if not module._forward_pre_hooks:
            vars(module).pop("preparation", None)


def prepare_attention(attention: nn.Module, preparation: Preparation) -> None:
    vars(attention)["preparation"] = preparation


def _attend(inner: str, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Each token's key and value is rounded by itself, so this is the same as rounding them as they are cached.

    Unlike a rounding inside the cache, it is also met by a forward pass that uses none, as perplexity does.
    """
    preparation = preparation_of(module)
    query, key = preparation.rotation.apply(query), preparation.rotation.apply(key)
    # Each family has an eager attention of its own, beside its modules.
    attend = (
        AttentionInterface()[inner] if inner == "sdpa" else sys.modules[type(module).__module__].eager_attention_forward
    )
    keys, values = preparation.round(key), (preparation.value_rounding or preparation.round)(value)
    if preparation.recent:
        given = args[0] if args else kwargs.pop("attention_mask", None)
        args = (_mask_of_two_copies(given, query, key.shape[-2], preparation.recent), *args[1:])
        keys, values = torch.cat([keys, key], -2), torch.cat([values, value], -2)
    return attend(module, query, keys, values, *args, **kwargs)


def _mask_of_two_copies(mask: Tensor | None, query: Tensor, length: int, recent: int) -> Tensor:
    """For rounded keys followed by exact ones. A query sees the exact keys of its own run of `recent` tokens."""
    places, hidden = torch.arange(length, device=query.device), torch.finfo(query.dtype).min
    asking = places[length - query.shape[-2] :, None]
    mask = (places <= asking)[None, None] if mask is None else mask[..., :length]
    if mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, hidden)
    exact = places // recent == asking // recent
    return torch.cat([mask.masked_fill(exact, hidden), mask.masked_fill(~exact, hidden)], -1)
