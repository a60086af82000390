"""Open a float model by hub id, folder or object, and put it on its device."""

import time
from dataclasses import replace
from itertools import chain
from os import PathLike
from pathlib import Path

import torch
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from qworkbench.core.display import size
from qworkbench.core.errors import ModelError, some
from qworkbench.hardware.devices import dtype_name, explaining_memory_errors
from qworkbench.hardware.memory_maps import release_pages
from qworkbench.models.loaded import LoadedModel, shared_copy
from qworkbench.models.loading.mapped_model import mapped_model
from qworkbench.models.loading.placement import Arrangement, Device, Dtype, LoadOptions, arrange
from qworkbench.models.loading.source import Source, only_an_adapter, source_of
from qworkbench.models.loading.summary import ModelSummary
from qworkbench.models.structure.catcher import block_paths
from qworkbench.models.structure.expert_split import with_split_experts

_SMALLER = "Choose a smaller model, or another device."
_EXPANDING_CONFIGS = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}


def preview(
    name: str | PathLike[str], trust_remote_code: bool = False, device: Device = None, dtype: Dtype = None
) -> ModelSummary:
    """A model's size and whether it fits, from its config alone."""
    source = Source.at(name, trust_remote_code)
    skeleton = source.skeleton()
    return _summary(skeleton, source.name, _arranged(source, skeleton, LoadOptions(device, dtype)))


def open_original(
    model: str | PathLike[str] | Source | PreTrainedModel,
    tokenizer: str | PathLike[str] | PreTrainedTokenizerBase | None,
    load_options: LoadOptions,
    trust_remote_code: bool,
) -> tuple[LoadedModel, ModelSummary]:
    if isinstance(tokenizer, str | PathLike):
        tokenizer = Source.at(tokenizer, trust_remote_code).tokenizer()
    if tokenizer is not None and not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise ModelError(f"A {type(tokenizer).__name__} is not a tokenizer.", "Load one with AutoTokenizer.")
    if not isinstance(model, nn.Module):
        source = model if isinstance(model, Source) else Source.at(model, trust_remote_code)
        return open_source(source, tokenizer, load_options)

    if any(hasattr(module, "base_layer") for module in model.modules()):  # peft's wrapper of an adapted layer
        raise only_an_adapter(f"This {type(model).__name__}")
    if not isinstance(model, PreTrainedModel) or not model.can_generate() or model.config.is_encoder_decoder:
        raise ModelError(
            f"{type(model).__name__} is not a causal language model.", "Load it with AutoModelForCausalLM."
        )
    if tokenizer is None:
        raise ModelError("A model object needs its tokenizer.", "Write Study(model, tokenizer=tokenizer).")
    folder = Path(model.name_or_path).resolve() if model.name_or_path and Path(model.name_or_path).is_dir() else None
    name = folder.name if folder else model.name_or_path or type(model).__name__
    if empty := [key for key, tensor in chain(model.named_parameters(), model.named_buffers()) if tensor.is_meta]:
        raise ModelError(
            f"{name} has no data for {some(empty)} (on the meta device).",
            "Load the whole model, without offloading, or give its hub id or folder.",
        )
    _refuse_quantized(model, name)
    if load_options.device is None and load_options.device_map is None:
        load_options = _as_it_lies(model, load_options)
    # The user has loaded this model and its tokenizer, so any code of theirs is running already.
    loaded = LoadedModel(
        _undispatched(model), tokenizer, name, model.dtype, folder, True, max_memory=load_options.max_memory
    )
    loaded = replace(loaded, source=source_of(model))
    return _placed(loaded, arrange(model, model.dtype, load_options, in_files=False), spilling=False)


def open_source(
    source: Source, tokenizer: PreTrainedTokenizerBase | None, load_options: LoadOptions
) -> tuple[LoadedModel, ModelSummary]:
    began, skeleton = time.perf_counter(), source.skeleton()
    arrangement = _arranged(source, skeleton, load_options)
    if not (expected := _summary(skeleton, source.name, arrangement)).fits:
        raise ModelError(
            f"{source.name} needs {size(expected.bytes)} in {expected.dtype}"
            f"{', even a block at a time' if expected.streamed else ''}, and {expected.device} has "
            f"{size(expected.free_bytes)} free.",
            _SMALLER if expected.streamed else "Let it be streamed, or choose another device.",
        )
    try:
        tokenizer = source.tokenizer() if tokenizer is None else tokenizer
        with explaining_memory_errors(_SMALLER):
            model, unused = mapped_model(source, skeleton, streamed=bool(arrangement.offloads))
    except ModelError as error:
        if source.file("quantize_config.json"):  # AutoGPTQ's older checkpoints say so nowhere else
            raise _quantized_already(source.name, None) from error
        raise
    if model.dtype != (source.config.dtype or torch.float32):  # the config did not say what the files hold
        arrangement = arrange(model, model.dtype, load_options, in_files=True)
    loaded = LoadedModel(
        model,
        tokenizer,
        source.name,
        model.dtype,
        source.folder,
        source.trust_remote_code,
        max_memory=load_options.max_memory,
        source=source.pinned(),
        unused=unused,
    )
    loaded, summary = _placed(loaded, arrangement, spilling=True)
    return replace(loaded, location=source.pinned().location, load_seconds=time.perf_counter() - began), summary


def _arranged(source: Source, skeleton: PreTrainedModel, load_options: LoadOptions) -> Arrangement:
    _refuse_quantized(skeleton, source.name)
    return arrange(skeleton, source.config.dtype or torch.float32, load_options, in_files=True)


def _placed(loaded: LoadedModel, arrangement: Arrangement, *, spilling: bool) -> tuple[LoadedModel, ModelSummary]:
    with explaining_memory_errors(_SMALLER):
        model = arrangement.apply(with_split_experts(loaded.model), spilling=spilling)
    release_pages()
    stored = arrangement.placement.stored_dtype
    return replace(loaded, model=model, stored_dtype=stored), _summary(model, loaded.name, arrangement)


def _as_it_lies(model: PreTrainedModel, load_options: LoadOptions) -> LoadOptions:
    """A model that the user has put on a GPU, or on several, stays there."""
    if len({parameter.device for parameter in model.parameters()}) == 1 or load_options.stream is not None:
        return replace(load_options, device=None if model.device.type == "cpu" else model.device)
    homes = {path: next(model.get_submodule(path).parameters()).device for path in block_paths(model)}
    return replace(load_options, device_map={"": model.device, **homes})


def _undispatched(model: PreTrainedModel) -> PreTrainedModel:
    """Without the hooks that `from_pretrained(device_map=...)` leaves, since `offload` has its own."""
    if not hasattr(model, "hf_device_map"):
        return model
    from accelerate.hooks import remove_hook_from_module

    model = remove_hook_from_module(shared_copy(model), recurse=True)
    del model.hf_device_map
    return model


def _refuse_quantized(model: PreTrainedModel, name: str) -> None:
    packed = any(hasattr(module, "quantized_weight") for module in model.modules())  # a variant's own model
    config = getattr(model.config, "quantization_config", None)
    if packed or config:
        method = config.get("quant_method") if isinstance(config, dict) else getattr(config, "quant_method", None)
        raise _quantized_already(name, getattr(method, "value", method))


def _quantized_already(name: str, method: object) -> ModelError:
    if str(method) not in _EXPANDING_CONFIGS:
        return ModelError(
            f"{name} is quantized already.",
            "Start from its float original. To measure it beside that, try study.add(qw.load(...)).",
        )
    return unread_quantization(name, method)


def unread_quantization(name: str, method: object) -> ModelError:
    remedy = "Start from its float original."
    if expanding := _EXPANDING_CONFIGS.get(str(method)):
        remedy = (
            "Expand it to floats with `AutoModelForCausalLM.from_pretrained(..., quantization_config="
            f"transformers.{expanding}(dequantize=True))`, and give Study that model."
        )
    return ModelError(f"{name} is quantized already, in the format {method!r}, which is not read yet.", remedy)


def _summary(model: PreTrainedModel, name: str, arrangement: Arrangement) -> ModelSummary:
    config, where = model.config.get_text_config(), arrangement.placement
    others = {str(offload.device) for offload in arrangement.offloads.values()} - {str(where.device)}
    return ModelSummary(
        name=name,
        family=model.config.model_type,
        parameters=model.num_parameters(),
        blocks=config.num_hidden_layers,
        width=config.hidden_size,
        context=getattr(config, "max_position_embeddings", None),
        stored_dtype=dtype_name(where.stored_dtype),
        dtype=dtype_name(where.dtype),
        device=str(where.device),
        bytes=arrangement.bytes,
        free_bytes=where.free_bytes,
        streamed=arrangement.streamed,
        other_devices=tuple(sorted(others)),
        notices=where.notices,
    )
