"""Build a model from packed layers and float tensors, whatever format they were read from."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from qworkbench.core.errors import warn
from qworkbench.formats.common.stored_weight import check_shapes
from qworkbench.grids.common.qparams import QuantizedWeight
from qworkbench.hardware.devices import explaining_memory_errors
from qworkbench.hardware.memory_maps import release_pages
from qworkbench.layers.embeddings import PackedHead, hold_embeddings, install_embeddings, is_plain, is_tied
from qworkbench.layers.packed_linear import PackedLinear
from qworkbench.models.linear import bias_of, is_conv1d, is_linear, weight_of
from qworkbench.models.loading.mapped_model import fill_experts
from qworkbench.models.loading.placement import Arrangement
from qworkbench.models.loading.source import complete_model
from qworkbench.models.offload import spill
from qworkbench.models.structure.blocks import Layer
from qworkbench.models.structure.expert_split import split_in_place, with_split_experts
from qworkbench.models.structure.experts import split_layers

SPILLED_AT_ONCE = 2**26  # bytes; more for a large model, since each file stays open


def packable_layers(skeleton: PreTrainedModel) -> Iterator[Layer]:
    end_of = {skeleton.get_input_embeddings(): "embeddings", skeleton.get_output_embeddings(): "head"}
    for name, module in skeleton.named_modules():
        if is_plain(module) if module in end_of else is_linear(module):
            outputs, inputs = weight_of(module).shape
            yield Layer(name, name, outputs, inputs, is_conv1d(module), end_of.get(module))


def packed_module(layer: Layer, weight: QuantizedWeight) -> PackedLinear:
    """Kernels trust a layer's shapes and codes, so whatever does not fit raises ValueError here."""
    qparams, scheme = weight.qparams, weight.qparams.scheme
    if scheme.bits not in range(2, 9) or scheme.bits != (scheme.kind.bits or scheme.bits):
        raise ValueError(f"its grid cannot have {scheme.bits} bits")
    check_shapes(weight, layer.outputs, layer.inputs)
    is_typed = qparams.scales.is_floating_point() != bool(scheme.kind.super_block)
    if not (is_typed and qparams.sizes.isfinite().all() and qparams.zero_codes.isfinite().all()):
        raise ValueError("its scales are not finite")
    if int(weight.codes.max()) > qparams.levels.top:
        raise ValueError("some of its codes stand for no level")
    if weight.order is not None and (layer.role or not torch.equal(weight.order.sort()[0], torch.arange(layer.inputs))):
        raise ValueError("the order of its columns cannot be used")
    return PackedHead(weight, None) if layer.role else PackedLinear(weight, None, layer.conv1d)


def in_model_dtype(weight: QuantizedWeight, stored: torch.dtype) -> QuantizedWeight:
    """Where nothing is lost, and the grid has no dtype of its own, scales go back to the model's one dtype."""
    qparams = weight.qparams
    if qparams.scheme.kind.scale_bits or not torch.equal(qparams.scales.to(stored).float(), qparams.scales.float()):
        return weight
    return replace(weight, qparams=replace(qparams, scales=qparams.scales.to(stored)))


class Overflow:
    """If a checkpoint is to be streamed, its layers go on to scratch files as they are read, several to a file."""

    def __init__(self, streamed: bool) -> None:
        self._streamed, self._held, self._spilled = streamed, nn.ModuleList(), 0

    def add(self, layer: Layer, module: PackedLinear) -> None:
        release_pages()
        if self._streamed and not layer.role:
            self._held.append(module)
        if (held := sum(b.nbytes for b in self._held.buffers())) > max(SPILLED_AT_ONCE, self._spilled // 64):
            spill(self._held, torch.float32)
            self._held, self._spilled = nn.ModuleList(), self._spilled + held


def assembled(
    skeleton: PreTrainedModel,
    config: PreTrainedConfig,
    name: str,
    packed: Mapping[Layer, PackedLinear],
    floats: Mapping[str, Tensor],
    stored: torch.dtype,
) -> PreTrainedModel:
    """transformers loads the floats. For each packed weight it is given a stand-in that takes no memory."""
    tensors = dict(floats)
    for layer, module in packed.items():
        original = skeleton.get_submodule(layer.name)
        tensors[f"{layer.name}.weight"] = torch.zeros((), dtype=stored).expand(original.weight.shape)
        # AutoGPTQ gives every layer a bias, if only of zeros.
        if bias_of(original) is None and (bias := tensors.pop(f"{layer.name}.bias", None)) is not None and bias.any():
            module.bias = nn.Parameter(bias.to(stored), requires_grad=False)
    experts = {key: tensors.pop(key) for path in split_layers(skeleton) if (key := f"{path}.weight") in tensors}
    model = complete_model(type(skeleton), name, None, config=config, state_dict=tensors, dtype=stored)
    if experts:
        split_in_place(model)
        fill_experts(model, experts, name)
    else:
        model = with_split_experts(model)

    by_role = {layer.role: module for layer, module in packed.items() if isinstance(module, PackedHead)}
    if "embeddings" in by_role and is_tied(model):
        by_role.setdefault("head", by_role["embeddings"])
    if "head" in by_role and (bias := bias_of(model.get_output_embeddings())) is not None:
        by_role["head"].bias = nn.Parameter(bias, requires_grad=False)
    for layer, module in packed.items():
        if not layer.role:
            if (bias := bias_of(model.get_submodule(layer.name))) is not None:
                module.bias = nn.Parameter(bias, requires_grad=False)
            model.set_submodule(layer.name, module)
    install_embeddings(model, by_role.get("embeddings"), by_role.get("head"))
    return model


def placed(model: PreTrainedModel, arrangement: Arrangement) -> PreTrainedModel:
    warn(arrangement.placement.notices)
    hold_embeddings(model, arrangement.placement.dtype)
    with explaining_memory_errors("Choose another device."):
        model = arrangement.apply(model, spilling=True)
    release_pages()
    return model
