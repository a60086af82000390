"""The two kinds of linear layer. GPT-2's `Conv1D` stores its weight transposed; only this file knows."""

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | Conv1D)


def is_conv1d(module: nn.Module) -> bool:
    return isinstance(module, Conv1D)


def weight_of(module: nn.Module) -> Tensor:
    """(outputs, inputs), whichever kind the layer is."""
    weight = module.get_parameter("weight").detach()
    return weight.T if is_conv1d(module) else weight


def bias_of(module: nn.Module) -> Tensor | None:
    bias = getattr(module, "bias", None)
    return None if bias is None else bias.detach()


def set_weight(module: nn.Module, W: Tensor) -> None:
    """Give a layer a new Parameter, in the old one's dtype. The old one's storage may be the original's."""
    W = W.to(module.get_parameter("weight").dtype)
    module.weight = nn.Parameter(W.T.contiguous() if is_conv1d(module) else W, requires_grad=False)


def float_layer(W: Tensor, bias: Tensor | None, conv1d: bool) -> nn.Module:
    outputs, inputs = W.shape
    with torch.device("meta"):
        layer = Conv1D(outputs, inputs) if conv1d else nn.Linear(inputs, outputs, bias=bias is not None)
    set_weight(layer.to(W.dtype), W)
    if bias is not None:
        layer.bias = nn.Parameter(bias, requires_grad=False)
    return layer
