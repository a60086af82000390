"""Open a checkpoint. Packed layers are never expanded, so it takes about as much memory as disk."""

import copy
import time
from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from typing import Any

import torch

from qworkbench.core.errors import CheckpointError, first_line, some, warn
from qworkbench.core.files import read_json
from qworkbench.formats import FORMATS, own
from qworkbench.formats.assembly import Overflow, assembled, in_model_dtype, packable_layers, packed_module, placed
from qworkbench.formats.format import PackedFormat
from qworkbench.formats.gguf.reader import find_gguf, read_gguf
from qworkbench.formats.gptq import GPTQ
from qworkbench.formats.provenance import Provenance
from qworkbench.formats.shards import UNSEEN_STEM, by_layer, read_shard, shard_paths
from qworkbench.layers.simulation import Preparation, prepare_input
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.loading.file_checks import HEADER_BYTES
from qworkbench.models.loading.original import open_source, unread_quantization
from qworkbench.models.loading.placement import Device, Dtype, LoadOptions, arrange
from qworkbench.models.loading.source import Source
from qworkbench.models.loading.unused_tensors import unused_tensors
from qworkbench.models.structure.experts import set_aside, split_experts

# What a decoder may raise, given a config or tensors of the wrong kind.
UNREADABLE = (KeyError, ValueError, RuntimeError, TypeError, AttributeError, IndexError, ZeroDivisionError)


def read_checkpoint(
    where: str | PathLike[str], device: Device, dtype: Dtype, trust_remote_code: bool, stream: bool | None = None
) -> tuple[LoadedModel, Provenance]:
    began = time.perf_counter()
    if found := find_gguf(where):
        loaded, provenance = read_gguf(*found, LoadOptions(device, dtype, stream)), Provenance.read(*found)
        return replace(loaded, load_seconds=time.perf_counter() - began), provenance
    source = Source.at(where, trust_remote_code)
    quantization, provenance = quantization_of(source), Provenance.read(source)
    if quantization:
        loaded = read_packed(source, quantization, LoadOptions(device, dtype, stream))
        return replace(loaded, load_seconds=time.perf_counter() - began), provenance
    loaded, summary = open_source(source, None, LoadOptions(device, dtype, stream))
    warn(summary.notices)
    return loaded, provenance


def quantization_of(source: Source) -> dict[str, Any]:
    """AutoGPTQ kept its settings in a file of their own, and at first in no other place."""
    config = getattr(source.config, "quantization_config", None)
    if not config and (path := source.file(GPTQ.config_file)):
        config = read_json(path, HEADER_BYTES)
        config = {"quant_method": GPTQ.name, **config} if isinstance(config, dict) else config
    if config and not isinstance(config, Mapping):
        raise CheckpointError(f"The quantization config of {source.name} is not an object.", "Copy it again.")
    return dict(config or {})


def read_packed(source: Source, quantization: dict[str, Any], load_options: LoadOptions) -> LoadedModel:
    format = FORMATS.get(str(quantization.get("quant_method")))
    if not isinstance(format, PackedFormat):
        raise CheckpointError(*unread_quantization(source.name, quantization.get("quant_method")).args)
    if format is own.OWN:
        own.check_version(source, quantization)
    skeleton, tokenizer = source.skeleton(), source.tokenizer()
    stems = [format.stem, UNSEEN_STEM]
    if format is GPTQ:  # AutoGPTQ's own names
        usual = f"gptq_model-{quantization.get('bits')}bit-{quantization.get('group_size')}g"
        stems += [quantization.get("model_file_base_name") or usual, usual]
    tensors = {key: tensor for path in shard_paths(source, stems) for key, tensor in read_shard(path).items()}
    stored, packed, roundings = source.config.dtype or torch.float32, {}, {}
    arrangement = arrange(
        skeleton, stored, load_options, in_files=True, packed_bytes=sum(t.nbytes for t in tensors.values())
    )
    experts, marks = set_aside(skeleton, tensors, stored), tuple(f".{marker}" for marker in format.markers)
    of_packed = {key.rpartition(".")[0] for key in tensors if key.endswith(marks)}
    floats = {key: tensor for key, tensor in tensors.items() if key.rpartition(".")[0] not in of_packed}
    unused = unused_tensors(skeleton, floats, source.name)
    tensors = {key: tensor for key, tensor in tensors.items() if key not in unused}
    if experts:
        split_experts(skeleton)
    owners, overflow = by_layer((tensors | experts).items()), Overflow(arrangement.streamed)
    del tensors, experts
    for layer in packable_layers(skeleton):
        if any(marker in owners.get(layer.name, ()) for marker in format.markers):
            parts = owners.pop(layer.name)
            owners[layer.name] = {"bias": parts["bias"]} if "bias" in parts else {}
            try:
                packed[layer] = packed_module(layer, in_model_dtype(format.decode(layer, parts, quantization), stored))
                roundings[layer.name] = format.rounding(layer, parts, quantization)
            except UNREADABLE as error:
                reason = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
                raise CheckpointError(
                    f"The {format.name} layer {layer.name} cannot be read: {reason}.",
                    "Save the checkpoint again, or quantize its original here.",
                ) from error
            overflow.add(layer, packed[layer])
    floats = {f"{owner}.{name}".lstrip("."): t for owner, parts in owners.items() for name, t in parts.items()}
    unread = {key for key in (*floats, *unused) if key.endswith((*marks, "_scale", ".scales"))}
    if unread := unread - skeleton.state_dict().keys():
        raise CheckpointError(
            f"In {source.name}, {some(sorted(unread))} belong to no packed linear layer that can be read.",
            "Give a whole checkpoint of packed weights.",
        )

    config = copy.deepcopy(source.config)
    vars(config).pop("quantization_config", None)
    model = assembled(skeleton, config, source.name, packed, floats, stored)
    model.generation_config = source.generation_config() or model.generation_config
    model, stored = placed(model, arrangement), arrangement.placement.stored_dtype
    for name, rounding in roundings.items():
        prepare_input(model.get_submodule(name), Preparation(rounding=rounding))
    if format is own.OWN and quantization.get("simulates"):
        own.read_simulation(source, model)
    loaded = LoadedModel(model, tokenizer, source.name, stored, source.folder, source.trust_remote_code)
    return replace(loaded, source=source.pinned(), unused=unused)
