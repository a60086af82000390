"""Write a model as safetensors, and read each layer back. Neither step holds more than one shard."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from qworkbench.core.errors import CheckpointError
from qworkbench.formats.common.config_file import keep_older_settings
from qworkbench.formats.common.shards import by_layer, read_shard, write_shards
from qworkbench.formats.common.spec import CheckpointSpec, stored_layers
from qworkbench.grids.common.qparams import QuantizedWeight
from qworkbench.hardware.memory_maps import in_parts, release_pages
from qworkbench.layers.embeddings import HalfHead, restore_embeddings, swap
from qworkbench.layers.packed_linear import PackedLinear, effective_weight, packed_layers
from qworkbench.models.loaded import LoadedModel, moved_copy, shared_copy
from qworkbench.models.structure.blocks import Layer
from qworkbench.models.structure.experts import Split, file_name, joined

if TYPE_CHECKING:
    from qworkbench.formats.common.packed import PackedFormat

# So many weights of a layer are expanded at a time to be compared.
COMPARED_AT_ONCE = 2**22


def write_tensors(
    loaded: LoadedModel, format: "PackedFormat | None", spec: CheckpointSpec, folder: Path, stem: str
) -> None:
    """The weights, the config and the generation config. With no `format`, layers are expanded to floats."""
    model, layers, stored = float_part(loaded), stored_layers(loaded.model), loaded.stored_dtype
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = spec.tied
    packs, unstacks = bool(format), format and not format.stacks_float_experts(spec)
    if format:
        config = model.config.quantization_config = format.config(spec)
        if format.config_file:
            (folder / format.config_file).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")

    def parts() -> Iterator[dict[str, Tensor]]:
        # Experts that are all saved in float go back into the 3-D parameters that transformers expects.
        stacked = {
            f"{path}.": m
            for path, m in loaded.model.named_modules()
            if isinstance(m, Split) and not (packs and packed_layers(m))
        }
        inside = tuple(f"{path}{index}." for path, module in stacked.items() for index in range(module.count))
        for path, experts in stacked.items():
            stacks = {path + name: W for name, W in joined(experts, lambda layer: effective_weight(layer).to(stored))}
            yield _as_on_disk(model, stacks) if unstacks else stacks
        yield from ({name: tensor} for name, tensor in float_tensors(model).items() if not name.startswith(inside))
        for layer, module in layers.items():
            if layer.name.startswith(inside):
                continue
            if format:
                tensors = format.encode(module.quantized_weight(), spec.roundings.get(layer.name))
            else:
                tensors = {"weight": module.to_float(stored).get_parameter("weight").detach()}
            yield {f"{layer.name}.{key}": tensor for key, tensor in tensors.items()}

    # Saving refuses a generation config with idle sampling settings, though many published models have one.
    generation, model.generation_config = model.generation_config, type(model.generation_config)()
    # A packed config names layers as the model does, so their tensors must not go back to older names.
    # Experts and their routers are the exception.
    family = model.config.model_type if packs else ""
    renamed = ({file_name(name, family): tensor for name, tensor in part.items()} for part in parts())
    paths = write_shards(model, renamed, loaded.unused, folder, stem, not packs)
    keep_older_settings(model.config, loaded.source, folder)
    generation.to_json_file(folder / "generation_config.json")
    _check_tensors(model, layers, format, paths, family)


def _as_on_disk(model: PreTrainedModel, stacks: dict[str, Tensor]) -> dict[str, Tensor]:
    """Float experts as the family's own files have them, which for most is one by one, and as vLLM needs them."""
    model._weight_conversions = None  # the family's, and not those of this one source
    return {name: W.contiguous() for name, W in revert_weight_conversion(model, stacks).items()}


def float_part(loaded: LoadedModel) -> PreTrainedModel:
    """The model in its stored dtype, with nothing but the bias in place of each packed layer."""
    model = shared_copy(loaded.model)
    restore_embeddings(model, loaded.stored_dtype, HalfHead)
    for layer, module in stored_layers(model).items():
        if layer.role == "embeddings" and module is model.get_output_embeddings():
            swap(model, module, _holder(module.bias))
        model.set_submodule(layer.name, _holder(None if layer.role == "embeddings" else module.bias))
    return moved_copy(model, torch.device("cpu"), loaded.stored_dtype)


def float_tensors(model: PreTrainedModel) -> dict[str, Tensor]:
    """Tied tensors go by their first name."""
    names: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        names.setdefault(id(tensor), (name, tensor.detach().cpu()))
    return dict(names.values())


def same_weights(ours: QuantizedWeight, theirs: QuantizedWeight, slack: float = 0) -> bool:
    (outputs, inputs), step = ours.shape, max(1, COMPARED_AT_ONCE // ours.shape[1])
    return theirs.shape == (outputs, inputs) and all(
        torch.allclose(ours.rows(rows).dequantize().cpu(), theirs.rows(rows).dequantize(), rtol=0, atol=slack)
        for rows in (slice(start, start + step) for start in range(0, outputs, step))
    )


def expect(same: bool, what: str) -> None:
    if not same:
        raise CheckpointError(
            f"Reloaded, the checkpoint differs from the variant in {what}, so it was not saved.",
            "Try another format, and please report this.",
        )


def same_floats(ours: Tensor, theirs: Tensor) -> bool:
    return ours.shape == theirs.shape and all(
        torch.allclose(one, other, rtol=0, atol=0, equal_nan=True) for one, other in in_parts(ours, theirs)
    )


def _holder(bias: nn.Parameter | None) -> nn.Module:
    holder = nn.Module()
    holder.register_parameter("bias", bias)
    return holder


def _check_tensors(
    model: PreTrainedModel,
    layers: dict[Layer, PackedLinear],
    format: "PackedFormat | None",
    paths: list[Path],
    family: str,
) -> None:
    floats = {file_name(name, family): tensor for name, tensor in float_tensors(model).items()}
    waiting = {file_name(layer.name, family): layer for layer in layers}
    for path in paths:
        tensors = read_shard(path)
        for name in floats.keys() & tensors.keys():
            expect(same_floats(floats[name], tensors[name]), name)
        for name, parts in by_layer(tensors.items()).items():
            if name not in waiting or parts.keys() == {"bias"}:
                continue
            release_pages()
            layer = waiting.pop(name)
            if format:
                theirs = format.decode(layer, parts, model.config.quantization_config)
                expect(same_weights(layers[layer].quantized_weight(), theirs), name)
            else:
                W = layers[layer].to_float(parts["weight"].dtype).get_parameter("weight")
                expect(torch.equal(W.cpu(), parts["weight"]), name)
    # Floats may have gone back to older names. If any is missing, loading the model says so.
    expect(not (waiting and format), next(iter(waiting), ""))
