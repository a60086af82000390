"""Any variant, as what sets it apart from its original. It holds every grid and simulation."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel

from qworkbench.formats.common.spec import preparations_of, prepare, simulate, simulation_of
from qworkbench.formats.common.stored_weight import check_shapes, tensors_of, weight_from
from qworkbench.grids.common.qparams import QuantizedWeight
from qworkbench.hardware.devices import DTYPES, dtype_name, narrowed
from qworkbench.hardware.memory_maps import release_pages
from qworkbench.layers.embeddings import HalfHead, Lookup, PackedHead, is_tied, pack_embeddings, restore_embeddings
from qworkbench.layers.packed_linear import PackedLinear, packed_layers
from qworkbench.models.linear import bias_of, is_conv1d, weight_of
from qworkbench.models.loaded import LoadedModel, moved_copy, shared_copy
from qworkbench.models.loading.placement import stop_offloading
from qworkbench.models.loading.source import Source, in_library, loaders_of
from qworkbench.models.offload import apply_offload, bring
from qworkbench.models.structure.expert_split import with_split_experts

# Keys of a config that say where it came from or how it is held, and not what the model computes.
_INCIDENTAL = ("_name_or_path", "dtype", "transformers_version", "architectures", "tie_word_embeddings")


def describe_variant(variant: LoadedModel, original: LoadedModel, folder: Path) -> dict[str, Any]:
    """What `core.record` can store. A tokenizer or a config of the variant's own is written into `folder`."""
    model = shared_copy(variant.model)
    restore_embeddings(model, model.dtype, HalfHead)
    own_config = _settings(model) != _settings(original.model)
    own_tokenizer = variant.tokenizer is not original.tokenizer
    with in_library():
        if own_config:
            model.config.save_pretrained(folder)
        if own_tokenizer:
            variant.tokenizer.save_pretrained(folder)
    theirs = {} if own_config else dict(original.model.named_parameters(remove_duplicate=False))
    embeddings, head, tied = model.get_input_embeddings(), model.get_output_embeddings(), is_tied(model)
    return {
        "source": variant.name,
        "stored_dtype": dtype_name(variant.stored_dtype),
        "load_seconds": variant.load_seconds,
        "bases": variant.bases,
        "own_config": own_config,
        "own_tokenizer": own_tokenizer,
        "generation": model.generation_config.to_json_string(),
        "tied": tied,
        **_changes(model, theirs, variant.stored_dtype),
        "head": _packed(head) if isinstance(head, PackedHead) else None,
        "embeddings": _packed(embeddings.table) if isinstance(embeddings, Lookup) and not tied else None,
        **simulation_of(model),
    }


def rebuild_variant(record: Mapping[str, Any], original: LoadedModel, folder: Path) -> LoadedModel:
    """A record that does not fit the model raises KeyError, AttributeError or ValueError."""
    source, device, dtype = Source(str(folder), original.trusted), original.model.device, original.model.dtype
    if record["own_config"]:
        with in_library(), torch.random.fork_rng(devices=[]):
            model = (
                getattr(transformers, loaders_of(source.config)[0])
                .from_config(source.config, dtype=dtype, trust_remote_code=original.trusted)
                .eval()
            )
        model = with_split_experts(model)
    else:
        model = shared_copy(original.model)

    if is_tied(model) and not record["tied"]:
        model.config.tie_word_embeddings = False
        head = model.get_output_embeddings()
        head.weight = nn.Parameter(head.weight.detach(), requires_grad=False)
    _apply_changes(model, record)
    by_role = {"head": model.get_output_embeddings(), "embeddings": model.get_input_embeddings()}
    weights = {role: record[role] and _unpacked(record[role], module) for role, module in by_role.items()}
    pack_embeddings(model, weights["head" if record["tied"] else "embeddings"], weights["head"])

    simulate(model, record)
    stop_offloading(model, original)
    for module in model.modules():
        apply_offload(module)
    model.generation_config = GenerationConfig.from_dict(json.loads(record["generation"]))
    return replace(
        original,
        model=moved_copy(model, device, dtype),
        tokenizer=source.tokenizer() if record["own_tokenizer"] else original.tokenizer,
        name=record["source"],
        stored_dtype=DTYPES[record["stored_dtype"]],
        bases=record["bases"],
        location=None,
        load_seconds=record["load_seconds"],
    )


def describe_block(block: nn.Module, original: nn.Module, stored: torch.dtype) -> dict[str, Any]:
    """The same for one block."""
    return {**_changes(block, dict(original.named_parameters()), stored), **preparations_of(block)}


def rebuild_block(block: nn.Module, record: Mapping[str, Any], device: torch.device, dtype: torch.dtype) -> None:
    """`block` is a copy of the original's, and becomes the one that was described."""
    _apply_changes(block, record)
    prepare(block, record)
    bring(block, device, dtype)


def _changes(model: nn.Module, theirs: Mapping[str, Tensor], stored: torch.dtype) -> dict[str, Any]:
    return {
        "floats": {
            name: narrowed(parameter, stored)
            for name, parameter in model.named_parameters()
            if parameter.numel() and not _same(parameter, theirs.get(name))
        },
        "packed": {n: _packed(m) for n, m in packed_layers(model).items() if not isinstance(m, PackedHead)},
    }


def _apply_changes(model: nn.Module, record: Mapping[str, Any]) -> None:
    for name, tensor in record["floats"].items():
        parameter = model.get_parameter(name)
        if parameter.shape != tensor.shape:
            raise ValueError(f"the shape of {name} is wrong")
        parameter.data = tensor.to(parameter, copy=True)  # the copy's Parameters are its own, so a tie survives
    for name, packed in record["packed"].items():
        old = model.get_submodule(name)
        model.set_submodule(name, PackedLinear(_unpacked(packed, old), bias_of(old), is_conv1d(old)))


def _settings(model: PreTrainedModel) -> dict[str, Any]:
    return {key: value for key, value in model.config.to_dict().items() if key not in _INCIDENTAL}


def _same(ours: Tensor, theirs: Tensor | None) -> bool:
    release_pages()
    return theirs is not None and ours.shape == theirs.shape and torch.equal(ours.to(theirs), theirs)


def _packed(layer: Any) -> dict[str, Any]:
    return {"scheme": layer.scheme, **tensors_of(layer.quantized_weight())}


def _unpacked(record: Mapping[str, Any], old: nn.Module) -> QuantizedWeight:
    """`old` is the float layer that it replaces."""
    outputs, inputs = weight_of(old).shape
    weight = weight_from(record["scheme"], record, inputs)
    check_shapes(weight, outputs, inputs)
    return weight
