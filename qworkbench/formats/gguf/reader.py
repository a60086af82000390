"""Find a GGUF file and open it. Its blocks become packed layers, on the same kernels as any others."""

import os
from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import list_repo_files
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel

from qworkbench.core.errors import CheckpointError, QWorkbenchError, first_line, some, warn
from qworkbench.core.files import expanded
from qworkbench.formats.common.assembly import Overflow, assembled, packable_layers, packed_module, placed
from qworkbench.formats.common.provenance import PROVENANCE_FILE
from qworkbench.formats.common.shards import needed_file
from qworkbench.formats.gguf import blocks
from qworkbench.formats.gguf.architectures import KEYS, ROPE_FACTORS, config_from, row_order, tensor_names
from qworkbench.formats.gguf.generation import generation_from
from qworkbench.formats.gguf.header import Entry, read_header
from qworkbench.formats.gguf.vocabulary import tokenizer_from
from qworkbench.grids.common.qparams import QuantizedWeight
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.loading.placement import LoadOptions, arrange, is_streaming
from qworkbench.models.loading.source import Source, in_library

_DTYPES = {number: dtype for dtype, (number, _) in blocks.FLOAT_TYPES.items()}


def find_gguf(where: str | PathLike[str]) -> tuple[Source, str] | None:
    """The place and the name of the GGUF file that is meant, if one is.

    That is a file, "owner/repo/file.gguf" on the hub, or the only such file in a place with no other weights.
    """
    if not isinstance(where, str | PathLike):
        return None
    path, text = expanded(where), os.fspath(where)
    if path.suffix.lower() == ".gguf" and not path.is_dir():
        if path.is_file():
            return Source.at(path.parent), path.name
        owner, repo, name = [*text.split("/", 2), "", ""][:3]
        if isinstance(where, str) and name and owner[:1].isalnum() and ".." not in name and not Path(owner).exists():
            return Source.at(f"{owner}/{repo}"), name
        if text.count("/") != 1 or not isinstance(where, str) or path.parent.is_dir():  # or a repo's name ends so
            raise CheckpointError(f"There is no file {where}.", "Check the path.")
    source = Source.at(where)
    names = _listing(source)
    found = [name for name in names if name.lower().endswith(".gguf")]
    if not found or any(name.endswith((".safetensors", ".bin")) for name in names):
        return None
    if len(found) > 1:
        raise CheckpointError(
            f"{source.name} holds {len(found)} GGUF files: {some(found, 12)}.", f"Name one, as in {where}/{found[0]}."
        )
    return source, found[0]


def read_gguf(source: Source, name: str, load_options: LoadOptions) -> LoadedModel:
    path = needed_file(source, name)
    metadata, entries = read_header(path)
    if (family := metadata.get("general.architecture")) not in list(KEYS):
        raise CheckpointError(f"{name} holds a {family}, and GGUF is read for {', '.join(KEYS)}.", "Give another file.")
    if metadata.get("split.count", 1) not in (0, 1):
        raise CheckpointError(f"{name} is one part of a model.", "Join the parts with `llama-gguf-split --merge`.")
    streamed = is_streaming(path.stat().st_size, load_options)
    try:
        model, stored = _model(metadata, entries, name, Overflow(streamed))
        tokenizer = tokenizer_from(metadata)
        if len(metadata["tokenizer.ggml.tokens"]) > model.config.vocab_size:
            raise ValueError("it has more tokens than embeddings")
        model.generation_config = generation_from(metadata)
    except (QWorkbenchError, MemoryError):
        raise
    except Exception as error:  # the values come from the file, and tokenizers raises plain Exceptions
        reason = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
        raise CheckpointError(
            f"{path} cannot be read: {reason}.", "Fetch it again, or convert its original."
        ) from error
    model.config.bos_token_id, model.config.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
    arrangement = arrange(
        model, stored, replace(load_options, stream=streamed), in_files=True, packed_bytes=path.stat().st_size
    )
    # The files beside it are its own only if we saved them together.
    own = source if source.file(PROVENANCE_FILE) else None
    stored = arrangement.placement.stored_dtype
    return LoadedModel(placed(model, arrangement), tokenizer, Path(name).stem, stored, source.folder, source=own)


def read_tensor(entry: Entry, order: Tensor | None) -> QuantizedWeight | Tensor:
    """With its rows back in our order. A kind of block that we have no grid for is expanded to floats."""
    data = entry.read() if entry.type not in _DTYPES else entry.read().view(_DTYPES[entry.type])
    data = data if order is None else data[order.argsort()]
    if entry.type in _DTYPES:
        return data
    grids = {number: grid for grid, (number, _) in blocks.gguf_grids().items()}
    if entry.type in grids and data.dim() == 2:
        return blocks.decode(grids[entry.type], data)
    from gguf import GGMLQuantizationType, dequantize

    return torch.from_numpy(dequantize(data.numpy(), GGMLQuantizationType(entry.type)))


def _listing(source: Source) -> list[str]:
    if source.folder:
        return sorted(entry.name for entry in source.folder.iterdir() if entry.is_file())
    if "gguf" not in source.location.lower() and source.file("config.json"):
        return []  # an ordinary model, for which the hub need not be asked
    try:
        return list_repo_files(source.repository, revision=source.revision)
    except Exception:  # opening it as an ordinary model says what is wrong
        return []


def _model(
    metadata: Mapping[str, Any], entries: dict[str, Entry], name: str, overflow: Overflow
) -> tuple[PreTrainedModel, torch.dtype]:
    factors = _expanded(read_tensor(entries.pop(ROPE_FACTORS), None)).float() if ROPE_FACTORS in entries else None
    config = config_from(metadata, entries, entries["token_embd.weight"].shape[0], factors)
    with in_library(), torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config)
    layers = {f"{layer.name}.weight": layer for layer in packable_layers(skeleton)}
    packed, floats, unpacked, tensor_name = {}, {}, [], tensor_names(config)
    for key, parameter in skeleton.named_parameters():
        theirs, layer = tensor_name(key), layers.get(key)
        entry = entries.pop(theirs)
        if entry.shape != ((layer.outputs, layer.inputs) if layer else parameter.shape):
            raise ValueError(f"the shape of {theirs} is not the one that its header calls for")
        tensor = read_tensor(entry, row_order(theirs, entry.shape[0], config))
        if layer and isinstance(tensor, QuantizedWeight):
            packed[layer] = packed_module(layer, tensor)
            overflow.add(layer, packed[layer])
        else:
            floats[key] = _expanded(tensor).T.contiguous() if layer and layer.conv1d else _expanded(tensor)
            unpacked += [] if entry.type in _DTYPES else [theirs]
    if entries:
        raise ValueError(f"a {config.model_type} has no place for {some(list(entries))}")
    if unpacked:
        warn([f"In {name}, {some(unpacked)} are in blocks that no kernel here reads, so they are held as floats."])
    # Norms are stored in float32, whatever the model was. Take the narrowest dtype that loses nothing.
    lossless = (
        d for d in (torch.bfloat16, torch.float16) if all(torch.equal(t.to(d).to(t), t) for t in floats.values())
    )
    stored = config.dtype = next(lossless, torch.float32)
    return assembled(skeleton, config, name, packed, floats, stored), stored


def _expanded(tensor: QuantizedWeight | Tensor) -> Tensor:
    return tensor.dequantize() if isinstance(tensor, QuantizedWeight) else tensor
