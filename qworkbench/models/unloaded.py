"""Build a model whose weights stay in its files."""

from collections import Counter

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from qworkbench.errors import ModelError, some
from qworkbench.models.experts import set_aside, split_layers
from qworkbench.models.mapped import mapped_tensors
from qworkbench.models.source import Source, complete_model
from qworkbench.models.splitting import split_in_place


def mapped_model(source: Source, skeleton: PreTrainedModel) -> PreTrainedModel:
    """transformers takes tensors as they are, if they have its names, shapes and dtype."""
    tensors = {name: tensor for path in source.weight_files() for name, tensor in mapped_tensors(path).items()}
    dtypes = Counter(tensor.dtype for tensor in tensors.values() if tensor.is_floating_point())
    dtype = source.config.dtype or next((dtype for dtype, _ in dtypes.most_common()), torch.float32)
    experts = set_aside(skeleton, tensors, dtype)
    model = complete_model(type(skeleton), source.name, None, config=skeleton.config, state_dict=tensors, dtype=dtype)
    model.generation_config = source.generation_config() or model.generation_config
    if experts:
        split_in_place(model)
        fill_experts(model, experts, source.name)
    return model


def fill_experts(model: PreTrainedModel, tensors: dict[str, Tensor], name: str) -> None:
    """Give the experts' float layers the weights that `set_aside` took."""
    layers = {f"{path}.weight": layer for path, layer in split_layers(model).items() if isinstance(layer, nn.Linear)}
    layers = {key: layer for key, layer in layers.items() if not any(layer.weight.stride())}  # still stand-ins
    if wrong := [
        key for key, layer in layers.items() if key not in tensors or tensors[key].shape != layer.weight.shape
    ]:
        raise ModelError(f"{name} has no weights of the right shape for {some(wrong)}.", "Fetch the model again.")
    for key, layer in layers.items():
        layer.weight = nn.Parameter(tensors[key].to(layer.weight.dtype), requires_grad=False)
