"""Build a model whose weights stay in its files."""

import copy
from collections import Counter

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from qworkbench.core.errors import ModelError, some
from qworkbench.hardware.memory_maps import mapped_tensors
from qworkbench.models.loading.adapter import Adapter
from qworkbench.models.loading.expansion import expanded_tensors, release_kind
from qworkbench.models.loading.pickled import pickled_tensors
from qworkbench.models.loading.source import Source, complete_model
from qworkbench.models.loading.spool import Spool
from qworkbench.models.loading.unused_tensors import unused_tensors
from qworkbench.models.structure.expert_split import split_in_place
from qworkbench.models.structure.experts import set_aside, split_layers


def mapped_model(
    source: Source, skeleton: PreTrainedModel, adapter: Adapter | None = None, *, streamed: bool
) -> tuple[PreTrainedModel, dict[str, Tensor]]:
    """The model, and the tensors that it has no use for.

    transformers takes tensors as they are, if they have its names, shapes and dtype. It would copy experts, so those
    of a `streamed` model go round it, unless peft has to find them in their usual places.
    """
    generation = source.generation_config()  # transformers would pass over a damaged one, and lose the stop tokens
    paths, spool, config = source.weight_files(), Spool(streamed), skeleton.config
    with source.explaining():
        tensors: dict[str, Tensor] = {}
        for path in paths:
            tensors |= pickled_tensors(path, source.name, spool) if path.suffix == ".bin" else mapped_tensors(path)
        if release_kind(config):
            tensors = expanded_tensors(tensors, config.quantization_config, stored_dtype(source), source.name, spool)
            config = copy.deepcopy(config)
            for part in (config, config.get_text_config()):
                vars(part).pop("quantization_config", None)
        dtypes = Counter(tensor.dtype for tensor in tensors.values() if tensor.is_floating_point())
        dtype = source.config.dtype or next((dtype for dtype, _ in dtypes.most_common()), torch.float32)
        apart = streamed and not (adapter and adapter.adapts_experts)
        experts = set_aside(skeleton, tensors, dtype) if apart else {}
        unused = unused_tensors(skeleton, tensors, source.name)
        tensors = {name: tensor for name, tensor in tensors.items() if name not in unused}
        options = {"config": config, "state_dict": tensors, "dtype": dtype}
        model = complete_model(type(skeleton), source.name, None, **options)
    model.generation_config = generation or model.generation_config
    model.name_or_path = model.config.name_or_path = source.repository
    if adapter:
        model = adapter.merged_into(model, spool)
    if experts:
        split_in_place(model)
        fill_experts(model, experts, source.name)
    return model, unused


def stored_dtype(source: Source) -> torch.dtype:
    """As far as its config tells. gpt-oss names none, and what it does not hold in MXFP4 is in bfloat16."""
    return source.config.dtype or (torch.bfloat16 if release_kind(source.config) else torch.float32)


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
