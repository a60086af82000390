"""Open a float model by hub id, folder or object, and put it on its device."""

import time
from dataclasses import replace
from itertools import chain
from os import PathLike
from pathlib import Path

import torch
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from qworkbench.errors import ModelError, some
from qworkbench.models.devices import Placement, dtype_name, explaining_memory_errors, place
from qworkbench.models.loaded import LoadedModel, moved_copy
from qworkbench.models.source import Source
from qworkbench.results.base import size
from qworkbench.results.model import ModelSummary

Device = str | torch.device | None
Dtype = str | torch.dtype | None

_SMALLER = "Choose a smaller model, or another device."


def preview(
    name: str | PathLike[str], trust_remote_code: bool = False, device: Device = None, dtype: Dtype = None
) -> ModelSummary:
    """A model's size and whether it fits, from its config alone."""
    return _preview(Source.at(name, trust_remote_code), device, dtype)


def open_original(
    model: str | PathLike[str] | PreTrainedModel,
    tokenizer: str | PathLike[str] | PreTrainedTokenizerBase | None,
    device: Device,
    dtype: Dtype,
    trust_remote_code: bool,
) -> tuple[LoadedModel, ModelSummary]:
    if isinstance(tokenizer, str | PathLike):
        tokenizer = Source.at(tokenizer, trust_remote_code).tokenizer()
    if tokenizer is not None and not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise ModelError(f"A {type(tokenizer).__name__} is not a tokenizer.", "Load one with AutoTokenizer.")
    if not isinstance(model, nn.Module):
        return open_source(Source.at(model, trust_remote_code), tokenizer, device, dtype)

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
    if len(devices := {str(parameter.device) for parameter in model.parameters()}) > 1:
        raise ModelError(
            f"{name} is spread over {some(sorted(devices))}.", "Load it on one device, without device_map."
        )
    _refuse_quantized(model, name)
    if device is None and model.device.type != "cpu":
        device = model.device
    # The user has loaded this model and its tokenizer, so any code of theirs is running already.
    loaded = LoadedModel(model, tokenizer, name, model.dtype, folder, trusted=True)
    return _placed(loaded, device, dtype)


def open_source(
    source: Source, tokenizer: PreTrainedTokenizerBase | None, device: Device, dtype: Dtype
) -> tuple[LoadedModel, ModelSummary]:
    began = time.perf_counter()
    expected = _preview(source, device, dtype)
    if not expected.fits:
        raise ModelError(
            f"{source.name} needs {size(expected.bytes)} in {expected.dtype}, and {expected.device} has "
            f"{size(expected.free_bytes)} free.",
            _SMALLER,
        )
    tokenizer = source.tokenizer() if tokenizer is None else tokenizer
    with explaining_memory_errors(_SMALLER):
        model = source.float_model()
    loaded = LoadedModel(model, tokenizer, source.name, model.dtype, source.folder, source.trust_remote_code)
    loaded, summary = _placed(loaded, device, dtype)
    return replace(loaded, location=source.location, load_seconds=time.perf_counter() - began), summary


def _preview(source: Source, device: Device, dtype: Dtype) -> ModelSummary:
    skeleton = source.skeleton()
    _refuse_quantized(skeleton, source.name)
    stored = source.config.dtype or torch.float32
    return _summary(skeleton, source.name, place(stored, skeleton.num_parameters(), device, dtype))


def _placed(loaded: LoadedModel, device: Device, dtype: Dtype) -> tuple[LoadedModel, ModelSummary]:
    where = place(loaded.stored_dtype, loaded.model.num_parameters(), device, dtype)
    with explaining_memory_errors(_SMALLER):
        model = moved_copy(loaded.model, where.device, where.dtype)
    return replace(loaded, model=model, stored_dtype=where.stored_dtype), _summary(model, loaded.name, where)


def _refuse_quantized(model: PreTrainedModel, name: str) -> None:
    packed = any(hasattr(module, "quantized_weight") for module in model.modules())  # a variant's own model
    if packed or getattr(model.config, "quantization_config", None):
        raise ModelError(
            f"{name} is quantized already.",
            "Start from its float original. To measure it beside that, use study.add(qw.load(...)).",
        )


def _summary(model: PreTrainedModel, name: str, where: Placement) -> ModelSummary:
    config = model.config.get_text_config()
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
        bytes=model.num_parameters() * where.dtype.itemsize,
        free_bytes=where.free_bytes,
        notices=where.notices,
    )
