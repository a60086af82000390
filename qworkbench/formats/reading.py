"""Open a checkpoint. Packed layers are never expanded, so it takes about as much memory as disk."""

import copy
import time
from dataclasses import replace
from os import PathLike
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from qworkbench.errors import CheckpointError, first_line, some, warn
from qworkbench.files import read_json
from qworkbench.formats import FORMATS
from qworkbench.formats.format import PackedFormat
from qworkbench.formats.provenance import Provenance
from qworkbench.models.devices import explaining_memory_errors, place
from qworkbench.models.linear import bias_of, is_conv1d, is_linear, weight_of
from qworkbench.models.loaded import LoadedModel, moved_copy
from qworkbench.models.loading import Device, Dtype, open_source
from qworkbench.models.source import Source, complete_model
from qworkbench.models.structure import Layer
from qworkbench.quant.grid import QuantizedWeight
from qworkbench.runtime.ends import hold_ends, is_plain, is_tied, pack_ends
from qworkbench.runtime.packed_linear import PackedLinear

_FETCH_AGAIN = "Copy or save the checkpoint again."


def read_checkpoint(
    where: str | PathLike[str], device: Device, dtype: Dtype, trust_remote_code: bool
) -> tuple[LoadedModel, Provenance]:
    began = time.perf_counter()
    source = Source.at(where, trust_remote_code)
    quantization = getattr(source.config, "quantization_config", None)
    provenance = Provenance.read(source)
    if quantization:
        loaded = _read_packed(source, dict(quantization), device, dtype)
        return replace(loaded, load_seconds=time.perf_counter() - began), provenance
    loaded, summary = open_source(source, None, device, dtype)
    warn(summary.notices)
    return loaded, provenance


def _read_packed(source: Source, quantization: dict, device: Device, dtype: Dtype) -> LoadedModel:
    format = FORMATS.get(quantization.get("quant_method", ""))
    if not isinstance(format, PackedFormat):
        raise CheckpointError(
            f"{source.name} is in the format {quantization.get('quant_method')!r}, which is not read.",
            "Give a compressed-tensors, GPTQ or float checkpoint.",
        )
    skeleton, tokenizer, tensors = source.skeleton(), source.tokenizer(), _read_tensors(source)
    stored = source.config.dtype or torch.float32
    packed, ends = {}, {}
    end_of = {skeleton.get_input_embeddings(): "embeddings", skeleton.get_output_embeddings(): "head"}
    for name, module in skeleton.named_modules():
        if (is_plain(module) if module in end_of else is_linear(module)) and f"{name}.{format.marker}" in tensors:
            own = [key for key in tensors if key.startswith(f"{name}.") and key != f"{name}.bias"]
            parts = {key.removeprefix(f"{name}."): tensors.pop(key) for key in own}
            outputs, inputs = weight_of(module).shape
            layer = Layer(name, name, outputs, inputs, is_conv1d(module), end_of.get(module))
            weight = _decode(format, layer, parts, quantization, stored)
            if layer.end:
                ends[layer.end] = weight
            else:
                packed[name] = PackedLinear(weight, None, layer.conv1d)
            # transformers loads the rest. It is given a stand-in for this weight that takes no memory.
            tensors[f"{name}.weight"] = torch.zeros((), dtype=stored).expand(module.weight.shape)
    unread = [key for key in tensors if key.endswith((f".{format.marker}", "_scale", ".scales"))]
    if unread := [key for key in unread if key not in skeleton.state_dict()]:
        raise CheckpointError(
            f"In {source.name}, {some(unread)} belong to no packed linear layer that can be read.",
            "Give a whole checkpoint of packed integer weights.",
        )

    config = copy.deepcopy(source.config)
    del config.quantization_config
    model = complete_model(type(skeleton), source.name, None, config=config, state_dict=tensors, dtype=stored)
    model.generation_config = source.generation_config() or model.generation_config
    for name, layer_module in packed.items():
        if (bias := bias_of(model.get_submodule(name))) is not None:
            layer_module.bias = torch.nn.Parameter(bias, requires_grad=False)
        model.set_submodule(name, layer_module)
    pack_ends(model, ends.get("embeddings"), ends.get("head", ends.get("embeddings") if is_tied(model) else None))

    where = place(stored, model.num_parameters(), device, dtype)
    warn(where.notices)
    hold_ends(model, where.dtype)
    with explaining_memory_errors("Choose another device."):
        model = moved_copy(model, where.device, where.dtype)
    return LoadedModel(model, tokenizer, source.name, where.stored_dtype, source.folder, source.trust_remote_code)


def _decode(
    format: PackedFormat, layer: Layer, parts: dict[str, Tensor], quantization: dict, stored: torch.dtype
) -> QuantizedWeight:
    try:
        weight = format.decode(layer, parts, quantization)
        grid = weight.grid
        shapes = {grid.scales.shape, grid.scales.shape if grid.zeros is None else grid.zeros.shape}
        groups = (layer.outputs, grid.scheme.groups(layer.inputs))
        if weight.codes.shape != (layer.outputs, layer.inputs) or shapes != {groups}:
            raise ValueError("the shapes of its tensors do not match the config")
        if not grid.scales.isfinite().all():
            raise ValueError("its scales are not finite")
    except (KeyError, ValueError, RuntimeError, TypeError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
        raise CheckpointError(
            f"The {format.name} layer {layer.name} cannot be read: {reason}.",
            "Save the checkpoint again, or quantize its original here.",
        ) from error
    # Where nothing is lost, scales go back to the model's one dtype.
    if torch.equal(grid.scales.to(stored).float(), grid.scales.float()):
        return replace(weight, grid=replace(grid, scales=grid.scales.to(stored)))
    return weight


def _read_tensors(source: Source) -> dict[str, Tensor]:
    names = {"model.safetensors"}
    if index := source.file("model.safetensors.index.json"):
        try:
            names = set(read_json(index)["weight_map"].values())
        except (KeyError, TypeError, AttributeError) as error:
            raise CheckpointError(f"{index} does not list the weights.", _FETCH_AGAIN) from error
    tensors: dict[str, Tensor] = {}
    for name in sorted(names):
        path = source.file(name) if Path(name).name == name else None  # never a name outside the folder
        if path is None:
            raise CheckpointError(f"{source.name} has no file {name}.", _FETCH_AGAIN)
        try:
            tensors |= load_file(path)
        except (SafetensorError, OSError) as error:
            raise CheckpointError(f"{path} is damaged: {first_line(error)}.", _FETCH_AGAIN) from error
    return tensors
