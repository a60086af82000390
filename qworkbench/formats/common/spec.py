"""What a checkpoint has to hold. The plan foresees it, a variant shows it, and formats and runtimes judge it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from qworkbench.grids.common.activations import Rounding
from qworkbench.grids.common.scheme import Scheme
from qworkbench.layers.embeddings import HalfHead, Lookup, is_tied, name_of
from qworkbench.layers.packed_linear import PackedLinear, packed_layers
from qworkbench.layers.simulation import PREFIX, prepare_attention, prepare_input, route_attention
from qworkbench.models.linear import is_linear
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.structure.blocks import ROUTERS_AND_GATES, Layer
from qworkbench.models.structure.experts import experts_path, file_name

Contents = Mapping[Layer, Scheme]


@dataclass(frozen=True)
class CheckpointSpec:
    """layers: the packed ones. floats: the names of the linear layers that are not.

    roundings: by layer name, how its input is rounded.
    extras: in words, whatever else happens as the model runs, such as the rounding of its KV cache.
    tied: whether the head is the embeddings. carried: the layers of the source that the model has no use for.
    routers: those that are not linear layers here. They are in float, and other readers make linear layers of them.
    stem: what to call the weights' file, in a format whose readers take any name. parts: of that one file.
    tower_file: the one that a vision tower was written to, if it has its own.
    """

    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    layers: Contents
    floats: Sequence[str] = ()
    roundings: Mapping[str, Rounding] = field(default_factory=dict)
    extras: Sequence[str] = ()
    architecture: type[PreTrainedModel] = PreTrainedModel
    dtype: torch.dtype = torch.float32
    tied: bool = False
    carried: Sequence[str] = ()
    routers: Sequence[str] = ()
    stem: str = "model"
    parts: int = 1
    tower_file: str = ""

    @property
    def family(self) -> str:
        return self.config.get_text_config().model_type

    @property
    def simulations(self) -> list[str]:
        return [*(["rounded activations"] if self.roundings else []), *self.extras]

    @property
    def unpacked(self) -> list[str]:
        """All that a reader has to be told to leave in float, by each name under which one may look for it."""
        names = [*self.floats, *self.routers, *self.carried]
        packed = {experts_path(layer.name) for layer in self.layers}
        names += [path for name in self.floats if (path := experts_path(name)) and path not in packed]
        return self.with_file_names(names)

    def with_file_names(self, names: Sequence[str]) -> list[str]:
        """transformers goes by the model's names, and vLLM by those in the files. It calls a `mamba` a `mixer`."""
        theirs = (file_name(name, self.config.model_type).replace(".mamba.", ".mixer.") for name in names)
        return [*dict.fromkeys([*names, *theirs])]

    @property
    def has_packed_embeddings(self) -> bool:
        return any(layer.role == "embeddings" for layer in self.layers)


def spec_of(loaded: LoadedModel) -> CheckpointSpec:
    model, simulation = loaded.model, simulation_of(loaded.model)
    inputs, attentions = simulation["inputs"], simulation["attentions"].values()
    extras = {
        "a rounded KV cache": any(each.rounding for each in attentions),
        "online rotations": any(each.rotation.steps for each in (*inputs.values(), *attentions)),
    }
    return CheckpointSpec(
        model.config,
        loaded.tokenizer,
        {layer: module.scheme for layer, module in stored_layers(model).items()},
        float_layers(model),
        {name: each.rounding for name, each in inputs.items() if each.rounding},
        [words for words, present in extras.items() if present],
        type(model),
        loaded.stored_dtype,
        is_tied(model),
        [
            name.removesuffix(".weight")
            for name, W in loaded.unused.items()
            if name.endswith(".weight") and W.dim() == 2
        ],
        [
            name
            for name, m in model.named_modules()
            if name.rpartition(".")[2] in ROUTERS_AND_GATES and _is_bare_matrix(m)
        ],
    )


def _is_bare_matrix(module: nn.Module) -> bool:
    return not is_linear(module) and any(n == "weight" and p.dim() == 2 for n, p in module.named_parameters())


def float_layers(model: PreTrainedModel) -> list[str]:
    head = model.get_output_embeddings()
    return [name for name, m in model.named_modules() if is_linear(m) or (m is head and isinstance(m, HalfHead))]


def stored_layers(model: PreTrainedModel) -> dict[Layer, PackedLinear]:
    """Each packed layer, under the name that a checkpoint gives it. A tied head goes by the embeddings'."""
    embeddings, head, stored = model.get_input_embeddings(), model.get_output_embeddings(), {}
    for name, module in packed_layers(model).items():
        end = "head" if module is head else None
        if isinstance(embeddings, Lookup) and module is embeddings.table:
            name, end = name_of(model, embeddings), "embeddings"
        stored[Layer(name, name, module.out_features, module.in_features, module.conv1d, end)] = module
    return stored


def simulation_of(model: PreTrainedModel) -> dict[str, Any]:
    """What the model does as it runs, besides multiplying, in a form that `core.record` can store."""
    return {"routed": model.config._attn_implementation.startswith(PREFIX), **preparations_of(model)}


def preparations_of(model: nn.Module) -> dict[str, Any]:
    prepared = {name: module for name, module in model.named_modules() if "preparation" in vars(module)}
    return {
        "inputs": {name: module.preparation for name, module in prepared.items() if module._forward_pre_hooks},
        "attentions": {name: module.preparation for name, module in prepared.items() if not module._forward_pre_hooks},
    }


def simulate(model: PreTrainedModel, simulation: Mapping[str, Any]) -> None:
    """The reverse of `simulation_of`."""
    if simulation["routed"]:
        route_attention(model)
    prepare(model, simulation)


def prepare(model: nn.Module, preparations: Mapping[str, Any]) -> None:
    for kind, install in (("inputs", prepare_input), ("attentions", prepare_attention)):
        for name, preparation in preparations[kind].items():
            install(model.get_submodule(name), preparation)
