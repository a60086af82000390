"""Write a GGUF file one tensor at a time, and read each back."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qworkbench.core.watching import reported
from qworkbench.formats.common.spec import stored_layers
from qworkbench.formats.common.tensors import expect, float_part, float_tensors, same_weights
from qworkbench.formats.gguf import blocks, parts
from qworkbench.formats.gguf.architectures import architecture_notices, describe, family_of, rope_tensors
from qworkbench.formats.gguf.generation import SAMPLING, describe_generation
from qworkbench.formats.gguf.layout import CHANGE_ERROR, FileTensor, file_layout, grouped
from qworkbench.formats.gguf.modelfile import write_modelfile
from qworkbench.formats.gguf.source import describe_source
from qworkbench.formats.gguf.tensors import from_file, to_file
from qworkbench.formats.gguf.tokenizer_check import fitted_tokenizer
from qworkbench.grids.common.qparams import LEAST_HALF, QuantizedWeight
from qworkbench.hardware.memory_maps import release_pages
from qworkbench.layers.packed_linear import PackedLinear
from qworkbench.models.loaded import LoadedModel


def write_gguf(loaded: LoadedModel, path: Path) -> list[str]:
    """Write the file and Ollama's Modelfile. Returns a notice for each thing of the model's that they cannot carry."""
    keys, notices = file_keys(loaded)
    write_gguf_weights(loaded, path, keys)
    notices += architecture_notices(loaded.model.config)
    if len(written := parts.written_parts(path)) > 1:
        notices.append(
            f"It is in {len(written)} files, which llama.cpp and qw.load find from the first. Ollama needs them "
            f"joined: llama-gguf-split --merge {written[0].name} {path.name}"
        )
    return [*notices, *write_modelfile(loaded, keys, path)]


def file_keys(loaded: LoadedModel) -> tuple[dict[str, Any], list[str]]:
    """Those of the tokenizer, the generation settings and the source; and notices of what they leave out."""
    keys, notices = fitted_tokenizer(loaded.tokenizer, loaded.vocabulary)
    generation, left_out = describe_generation(loaded, keys)
    # llama.cpp goes by a model's name to strip the spaces beside Phi-3's special tokens, and stops if it lacks them.
    if not {"<|endoftext|>", "<s>", "<unk>"} <= {*keys["tokenizer.ggml.tokens"]}:
        keys["general.name"] = re.sub(r"(?i)(phi)-?3", r"\1 3", loaded.name)
    return keys | generation | describe_source(loaded), [*notices, *left_out]


def model_keys(loaded: LoadedModel, file_type: int) -> dict[str, Any]:
    general = {"name": loaded.name, "file_type": file_type, "quantization_version": 2}
    return {f"general.{key}": value for key, value in general.items()} | describe(loaded.model.config)


def float_dtype(tensor: FileTensor, loaded: LoadedModel) -> torch.dtype:
    return loaded.stored_dtype if tensor.is_matrix else torch.float32


def write_gguf_weights(loaded: LoadedModel, path: Path, keys: Mapping[str, Any] | None = None) -> None:
    """The file or its parts, with the model's shape and tensors, and whatever other `keys` are given."""
    from gguf import GGMLQuantizationType, GGUFWriter

    config, factors = loaded.model.config, rope_tensors(loaded.model.config)
    layout = [*file_layout(loaded.model), *(FileTensor(name, (name,), tuple(t.shape)) for name, t in factors.items())]
    ours: dict[str, PackedLinear | Tensor] = {**float_tensors(float_part(loaded)), **factors}
    ours |= {f"{layer.name}.weight": module for layer, module in stored_layers(loaded.model).items()}

    listed, weights_by_type = [], Counter[int]()
    for tensor in layout:
        count, dtype = math.prod(tensor.shape), float_dtype(tensor, loaded)
        if tensor.keys and isinstance(first := ours[tensor.keys[0]], PackedLinear):
            grid, inputs = str(blocks.block_grid(first.scheme)), tensor.shape[-1]
            (number, as_a_file), size = blocks.gguf_grids()[grid], blocks.block_bytes(grid, count // inputs, inputs)
        else:
            (number, as_a_file), size = blocks.FLOAT_TYPES[dtype], count * dtype.itemsize
        listed.append((tensor, size, GGMLQuantizationType(number)))
        weights_by_type[as_a_file] += count if tensor.name.startswith("blk.") else 0
    most = parts.PART_BYTES if sum(size for _, size, _ in listed) > parts.PART_BYTES else 0
    writer = GGUFWriter(path, family_of(config).architecture, split_max_size=most)
    for tensor, size, kind in listed:
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size, kind)
    add_keys(writer, model_keys(loaded, weights_by_type.most_common(1)[0][0]) | dict(keys or {}))
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in reported(layout, "Writing"):
            release_pages()
            sources = [ours[key] for key in tensor.keys]
            writer.write_tensor_data(to_file(tensor, sources, float_dtype(tensor, loaded)).numpy())
    finally:
        writer.close()

    entries = parts.read_parts(parts.written_parts(path)[0].name, path.with_name)[1]
    for pieces in reported([*grouped(layout)], "Checking"):
        release_pages()
        for key, theirs in from_file(pieces, entries):
            expect(_same(ours[key], theirs, changed=bool(pieces[0].change)), pieces[0].name)


def _same(ours: PackedLinear | Tensor, theirs: QuantizedWeight | Tensor, changed: bool) -> bool:
    if isinstance(ours, PackedLinear) and isinstance(theirs, QuantizedWeight):
        # A plain integer's scale may be too small for any float16. Its weights are then all but 0.
        return same_weights(ours.quantized_weight(), theirs, 64 * LEAST_HALF if ours.scheme.kind.plain else 0)
    if not isinstance(ours, Tensor) or not isinstance(theirs, Tensor):
        return False
    ours, theirs = ours.flatten().to(theirs.dtype), theirs.flatten()
    return torch.allclose(ours, theirs, atol=CHANGE_ERROR) if changed else torch.equal(ours, theirs)


def add_keys(writer: Any, keys: Mapping[str, Any]) -> None:
    adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
    for key, value in keys.items():
        signed = key.startswith(SAMPLING) and type(value) is int
        (writer.add_int32 if signed else adders.get(type(value), writer.add_array))(key, value)
