"""Open a float model by hub id, folder or object, and put it on its device."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from qworkbench.core.display import size
from qworkbench.core.errors import ModelError, some
from qworkbench.hardware.devices import dtype_name, explaining_memory_errors
from qworkbench.hardware.memory_maps import release_pages
from qworkbench.models.loaded import LoadedModel, shared_copy
from qworkbench.models.loading.adapter import Adapter, is_adapted, merged_copy
from qworkbench.models.loading.expansion import release_kind
from qworkbench.models.loading.mapped_model import mapped_model, stored_dtype
from qworkbench.models.loading.placement import Arrangement, Device, Dtype, LoadOptions, arrange
from qworkbench.models.loading.source import Source, source_of
from qworkbench.models.loading.summary import ModelSummary
from qworkbench.models.structure.catcher import block_paths
from qworkbench.models.structure.expert_split import with_split_experts

_SMALLER = "Choose a smaller model, or another device."


@dataclass(frozen=True)
class FloatFile:
    """A model in a file that only its format can read. `read` is told whether it will be streamed."""

    name: str
    location: str
    skeleton: PreTrainedModel
    dtype: torch.dtype
    read: Callable[[bool], LoadedModel]

    def summary(self, load_options: LoadOptions) -> ModelSummary:
        return _summary(self.skeleton, self.name, arrange(self.skeleton, self.dtype, load_options, in_files=True))


def preview(
    name: str | PathLike[str], trust_remote_code: bool = False, device: Device = None, dtype: Dtype = None
) -> ModelSummary:
    """A model's size and whether it fits, from its config alone."""
    given = Source.at(name, trust_remote_code)
    source = adapter.base if (adapter := Adapter.at(given)) else given
    skeleton = source.skeleton()
    summary = _summary(skeleton, given.name, _arranged(source, skeleton, LoadOptions(device, dtype)))
    return _with_origin(summary, source, adapter)


def _given_tokenizer(given: Any, trust_remote_code: bool) -> tuple[PreTrainedTokenizerBase | None, Any]:
    """The tokenizer that the user means, and the processor if it came in one."""
    if isinstance(given, str | PathLike):
        return Source.at(given, trust_remote_code).tokenizer(), None
    tokenizer, processor = (given.tokenizer, given) if hasattr(given, "image_processor") else (given, None)
    if tokenizer is not None and not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise ModelError(f"A {type(tokenizer).__name__} is not a tokenizer.", "Load one with AutoTokenizer.")
    return tokenizer, processor


def open_original(
    model: str | PathLike[str] | Source | FloatFile | PreTrainedModel,
    tokenizer: Any,
    load_options: LoadOptions,
    trust_remote_code: bool,
) -> tuple[LoadedModel, ModelSummary]:
    """`tokenizer` may be a folder, a hub id, an object or a processor."""
    tokenizer, processor = _given_tokenizer(tokenizer, trust_remote_code)
    if isinstance(model, nn.Module):
        loaded, summary = _open_merged(model, tokenizer, load_options)
    elif isinstance(model, FloatFile):
        loaded, summary = _open_file(model, tokenizer, load_options)
    else:
        source = model if isinstance(model, Source) else Source.at(model, trust_remote_code)
        loaded, summary = open_source(source, tokenizer, load_options)
    return replace(loaded, given_processor=processor), summary


def _open_merged(
    model: Any, tokenizer: PreTrainedTokenizerBase | None, load_options: LoadOptions
) -> tuple[LoadedModel, ModelSummary]:
    if not is_adapted(model):
        return _open_object(model, tokenizer, load_options)
    _refuse_quantized(model, base := getattr(model, "name_or_path", "") or "Its base")
    with explaining_memory_errors("Save the adapter, and give its folder, so that it can be streamed."):
        loaded, summary = _open_object(merged_copy(model), tokenizer, load_options)
    name = f"{Path(base).name} with an adapter" if model.name_or_path else loaded.name  # it is no longer its base
    return replace(loaded, name=name, base=loaded.name if model.name_or_path else None), replace(summary, name=name)


def _open_object(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, load_options: LoadOptions
) -> tuple[LoadedModel, ModelSummary]:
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
    given: Source, tokenizer: PreTrainedTokenizerBase | None, load_options: LoadOptions
) -> tuple[LoadedModel, ModelSummary]:
    began, adapter = time.perf_counter(), Adapter.at(given)
    source = adapter.base if adapter else given
    skeleton = source.skeleton()
    arrangement = _arranged(source, skeleton, load_options)
    _check_room(_summary(skeleton, source.name, arrangement))
    try:
        tokenizer = (adapter or source).tokenizer() if tokenizer is None else tokenizer
        with explaining_memory_errors(_SMALLER):
            model, unused = mapped_model(source, skeleton, adapter, streamed=bool(arrangement.offloads))
    except ModelError as error:
        if source.file("quantize_config.json"):  # AutoGPTQ's older checkpoints say so nowhere else
            raise quantized_already(source.name) from error
        raise
    if model.dtype != stored_dtype(source):  # the config did not say what the files hold
        arrangement = arrange(model, model.dtype, load_options, in_files=True)
    loaded = LoadedModel(
        model,
        tokenizer,
        given.name,
        model.dtype,
        given.folder,
        source.trust_remote_code,
        max_memory=load_options.max_memory,
        source=source.pinned(),
        unused=unused,
        adapter=given.pinned() if adapter else None,
        base=source.name if adapter else None,
    )
    loaded, summary = _placed(loaded, arrangement, spilling=True)
    loaded = replace(loaded, location=given.pinned().location, load_seconds=time.perf_counter() - began)
    return loaded, _with_origin(summary, source, adapter)


def _open_file(
    file: FloatFile, tokenizer: PreTrainedTokenizerBase | None, load_options: LoadOptions
) -> tuple[LoadedModel, ModelSummary]:
    began, arrangement = time.perf_counter(), arrange(file.skeleton, file.dtype, load_options, in_files=True)
    _check_room(_summary(file.skeleton, file.name, arrangement))
    with explaining_memory_errors(_SMALLER):
        loaded = file.read(bool(arrangement.offloads))
    if loaded.stored_dtype != file.dtype:
        arrangement = arrange(loaded.model, loaded.stored_dtype, load_options, in_files=True)
    loaded = replace(loaded, tokenizer=tokenizer or loaded.tokenizer, max_memory=load_options.max_memory)
    loaded, summary = _placed(loaded, arrangement, spilling=True)
    return replace(loaded, location=file.location, load_seconds=time.perf_counter() - began), summary


def _check_room(expected: ModelSummary) -> None:
    if not expected.fits:
        raise ModelError(
            f"{expected.name} needs {size(expected.bytes)} in {expected.dtype}"
            f"{', even a block at a time' if expected.streamed else ''}, and {expected.device} has "
            f"{size(expected.free_bytes)} free.",
            _SMALLER if expected.streamed else "Let it be streamed, or choose another device.",
        )


def _with_origin(summary: ModelSummary, source: Source, adapter: Adapter | None) -> ModelSummary:
    steps = [f"expanded from {kind}"] if (kind := release_kind(source.config)) else []
    steps += [f"an adapter, merged into {source.name}"] if adapter else []
    return replace(summary, origin=", ".join(reversed(steps)))


def _arranged(source: Source, skeleton: PreTrainedModel, load_options: LoadOptions) -> Arrangement:
    if not release_kind(source.config):
        _refuse_quantized(skeleton, source.name)
    return arrange(skeleton, stored_dtype(source), load_options, in_files=True)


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
    config = getattr(getattr(model, "config", None), "quantization_config", None)
    method = config.get("quant_method") if isinstance(config, dict) else getattr(config, "quant_method", None)
    if getattr(method, "value", method) in ("fp8", "fbgemm_fp8", "mxfp4"):
        raise ModelError(f"{name} is quantized already.", "Give its folder or hub id, from which it is expanded.")
    if packed or config:
        raise quantized_already(name)


def quantized_already(name: str) -> ModelError:
    return ModelError(
        f"{name} is quantized already.",
        "Start from its float original. To measure it beside that, try study.add(qw.load(...)).",
    )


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
