"""Write a GGUF file one tensor at a time, and read each back."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qworkbench.formats.common.spec import stored_layers
from qworkbench.formats.common.tensors import expect, float_part, float_tensors, same_weights
from qworkbench.formats.gguf import blocks
from qworkbench.formats.gguf.architectures import ROPE_FACTORS, describe, rope_factors, row_order, tensor_names
from qworkbench.formats.gguf.generation import SAMPLING, describe_generation
from qworkbench.formats.gguf.header import read_header
from qworkbench.formats.gguf.modelfile import write_modelfile
from qworkbench.formats.gguf.reader import read_tensor
from qworkbench.formats.gguf.source import describe_source
from qworkbench.formats.gguf.tokenizer_check import fitted_tokenizer
from qworkbench.grids.common.qparams import LEAST_HALF, QuantizedWeight
from qworkbench.hardware.memory_maps import release_pages
from qworkbench.layers.packed_linear import PackedLinear
from qworkbench.models.linear import is_conv1d
from qworkbench.models.loaded import LoadedModel


def write_gguf(loaded: LoadedModel, path: Path) -> list[str]:
    """Write the file and Ollama's Modelfile. Returns a notice for each thing of the model's that they cannot carry."""
    keys, notices = file_keys(loaded)
    write_gguf_weights(loaded, path, keys)
    return [*notices, *write_modelfile(loaded, keys, path)]


def file_keys(loaded: LoadedModel) -> tuple[dict[str, Any], list[str]]:
    """Those of the tokenizer, the generation settings and the source; and notices of what they leave out."""
    keys, notices = fitted_tokenizer(loaded.tokenizer, loaded.vocabulary)
    generation, left_out = describe_generation(loaded, keys)
    return keys | generation | describe_source(loaded), [*notices, *left_out]


def model_keys(loaded: LoadedModel, file_type: int) -> dict[str, Any]:
    general = {"name": loaded.name, "file_type": file_type, "quantization_version": 2}
    return {f"general.{key}": value for key, value in general.items()} | describe(loaded.model.config)


def is_matrix(name: str, tensor: Tensor) -> bool:
    """llama.cpp reads only these in 16 bits. The other tensors are stored in float32."""
    return tensor.dim() == 2 and not name.startswith("position_embd")


def write_gguf_weights(loaded: LoadedModel, path: Path, keys: Mapping[str, Any] | None = None) -> None:
    """The file, with the model's shape and tensors, and whatever other `keys` are given."""
    from gguf import GGMLQuantizationType, GGUFWriter

    config, tensors = loaded.model.config, _tensors(loaded)
    writer, weights_by_type = GGUFWriter(path, config.model_type), Counter[int]()
    shape: tuple[int, ...]
    for name, tensor in tensors.items():
        if isinstance(tensor, PackedLinear):
            grid, shape = str(blocks.block_grid(tensor.scheme)), (tensor.out_features, tensor.in_features)
            (number, as_a_file), size = blocks.gguf_grids()[grid], blocks.block_bytes(grid, shape[0], shape[1])
        else:
            (number, as_a_file), size, shape = blocks.FLOAT_TYPES[tensor.dtype], tensor.nbytes, tuple(tensor.shape)
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, GGMLQuantizationType(number))
        weights_by_type[as_a_file] += int(np.prod(shape)) if name.startswith("blk.") else 0
    add_keys(writer, model_keys(loaded, weights_by_type.most_common(1)[0][0]) | dict(keys or {}))
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, tensor in tensors.items():
            data = blocks.encode(tensor.quantized_weight()).cpu() if isinstance(tensor, PackedLinear) else tensor
            order = row_order(name, len(data), config)
            release_pages()
            writer.write_tensor_data((data if order is None else data[order]).contiguous().view(torch.uint8).numpy())
    finally:
        writer.close()

    for name, entry in read_header(path)[1].items():
        release_pages()
        ours, theirs = tensors[name], read_tensor(entry, row_order(name, entry.shape[0], config))
        if isinstance(ours, PackedLinear) and isinstance(theirs, QuantizedWeight):
            # A plain integer's scale may be too small for any float16. Its weights are then all but 0.
            slack = 64 * LEAST_HALF if ours.scheme.kind.plain else 0
            expect(same_weights(ours.quantized_weight(), theirs, slack), name)
        else:
            expect(isinstance(ours, Tensor) and isinstance(theirs, Tensor) and torch.equal(ours, theirs), name)


def _tensors(loaded: LoadedModel) -> dict[str, PackedLinear | Tensor]:
    """By llama.cpp's names."""
    model, tensor_name = float_part(loaded), tensor_names(loaded.model.config)
    tensors: dict[str, PackedLinear | Tensor] = {}
    for key, tensor in float_tensors(model).items():
        name, transposed = tensor_name(key), is_conv1d(model.get_submodule(key.rpartition(".")[0]))
        tensors[name] = (tensor.T if transposed else tensor) if is_matrix(name, tensor) else tensor.float()
    tensors |= {tensor_name(f"{layer.name}.weight"): module for layer, module in stored_layers(loaded.model).items()}
    if (factors := rope_factors(model.config)) is not None:
        tensors[ROPE_FACTORS] = factors
    return tensors


def add_keys(writer: Any, keys: Mapping[str, Any]) -> None:
    adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
    for key, value in keys.items():
        signed = key.startswith(SAMPLING) and type(value) is int
        (writer.add_int32 if signed else adders.get(type(value), writer.add_array))(key, value)
