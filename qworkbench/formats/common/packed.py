"""A format that lays the solver's own codes and scales out in safetensors, beside a config that announces it."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qworkbench.core.errors import CheckpointError, first_line, some
from qworkbench.formats.common.assembly import (
    Overflow,
    assembled,
    in_model_dtype,
    packable_layers,
    packed_module,
    placed,
)
from qworkbench.formats.common.format import Format
from qworkbench.formats.common.shards import UNSEEN_STEM, by_layer, read_shard, shard_paths
from qworkbench.formats.common.sizes import other_bytes
from qworkbench.formats.common.spec import CheckpointSpec
from qworkbench.formats.common.tensors import write_tensors
from qworkbench.grids.common.activations import Rounding
from qworkbench.grids.common.qparams import QuantizedWeight
from qworkbench.layers.simulation import Preparation, prepare_input
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.loading.placement import LoadOptions, arrange
from qworkbench.models.loading.source import Source
from qworkbench.models.loading.unused_tensors import unused_tensors
from qworkbench.models.structure.blocks import Layer
from qworkbench.models.structure.experts import set_aside, split_experts

# What a decoder may raise, given a config or tensors of the wrong kind.
UNREADABLE = (KeyError, ValueError, RuntimeError, TypeError, AttributeError, IndexError, ZeroDivisionError)


class PackedFormat(Format):
    """A safetensors layout for the solver's own codes and scales. Its name is the config's `quant_method`."""

    markers: Sequence[str]  # a layer is packed if it has a tensor of one of these names
    stem = "model"  # of the files that hold the tensors
    config_file: str | None = None  # where its readers expect a second copy of the config

    def conflicts(self, spec: CheckpointSpec) -> list[str]:
        empty = [] if spec.layers or self.grids is None else ["There are no packed layers. Use the format 'dense'."]
        return [*super().conflicts(spec), *empty]

    def other_bytes(self, loaded: LoadedModel, spec: CheckpointSpec) -> int:
        return other_bytes(self, loaded, spec)

    def stems(self, config: Mapping[str, Any]) -> list[str]:
        """What its files may be called."""
        return [self.stem, UNSEEN_STEM]

    def write_weights(self, loaded: LoadedModel, spec: CheckpointSpec, folder: Path, hidden: bool = False) -> None:
        # transformers only warns of a `quant_method` that it does not know, and goes on with random weights.
        unseen = self.stem == PackedFormat.stem and (hidden or "transformers" not in self.runtimes)
        write_tensors(loaded, self, spec, folder, UNSEEN_STEM if unseen else self.stem)

    def read(self, source: Source, config: dict[str, Any], options: LoadOptions) -> LoadedModel:
        """The checkpoint's model, with each packed layer from `decode`. `config` is its `quantization_config`."""
        return _read(self, source, config, options)

    def stacks_float_experts(self, spec: CheckpointSpec) -> bool:
        """Whether they stay in the model's 3-D parameters, rather than as the family's own files have them."""
        return False

    def config(self, spec: CheckpointSpec) -> dict[str, Any]:
        """The `quantization_config`."""
        raise NotImplementedError

    def encode(self, weight: QuantizedWeight, rounding: Rounding | None = None) -> dict[str, Tensor]:
        """`rounding` is that of the layer's input."""
        raise NotImplementedError

    def decode(self, layer: Layer, tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> QuantizedWeight:
        """Raises ValueError or KeyError for what it cannot read; the caller adds the names."""
        raise NotImplementedError

    def rounding(self, layer: Layer, tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> Rounding | None:
        """How the checkpoint says that the layer's input is rounded."""
        return None


def _read(format: PackedFormat, source: Source, quantization: dict[str, Any], load_options: LoadOptions) -> LoadedModel:
    skeleton, tokenizer = source.skeleton(), source.tokenizer()
    tensors = {
        key: tensor
        for path in shard_paths(source, format.stems(quantization))
        for key, tensor in read_shard(path).items()
    }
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
    loaded = LoadedModel(model, tokenizer, source.name, stored, source.folder, source.trust_remote_code)
    return replace(loaded, source=source.pinned(), unused=unused)
