"""Build a model whose weights stay in its files."""

from collections import Counter

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from qworkbench.core.errors import ModelError, some
from qworkbench.hardware.memory_maps import mapped_tensors
from qworkbench.models.loading.source import Source, complete_model
from qworkbench.models.loading.unused_tensors import unused_tensors
from qworkbench.models.structure.expert_split import split_in_place
from qworkbench.models.structure.experts import set_aside, split_layers


def mapped_model(
    source: Source, skeleton: PreTrainedModel, *, streamed: bool
) -> tuple[PreTrainedModel, dict[str, Tensor]]:
    """The model, and the tensors that it has no use for.

    transformers takes tensors as they are, if they have its names, shapes and dtype. It would copy experts, so those
    of a `streamed` model go round it.
    """
    generation = source.generation_config()  # transformers would pass over a damaged one, and lose the stop tokens
    paths = source.weight_files()
    with source.explaining():
        tensors = {name: tensor for path in paths for name, tensor in mapped_tensors(path).items()}
        dtypes = Counter(tensor.dtype for tensor in tensors.values() if tensor.is_floating_point())
        dtype = source.config.dtype or next((dtype for dtype, _ in dtypes.most_common()), torch.float32)
        experts = set_aside(skeleton, tensors, dtype) if streamed else {}
        unused = unused_tensors(skeleton, tensors, source.name)
        tensors = {name: tensor for name, tensor in tensors.items() if name not in unused}
        options = {"config": skeleton.config, "state_dict": tensors, "dtype": dtype}
        model = complete_model(type(skeleton), source.name, None, **options)
    model.generation_config = generation or model.generation_config
    model.name_or_path = model.config.name_or_path = source.repository
    if experts:
        split_in_place(model)
        fill_experts(model, experts, source.name)
    return model, unused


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
