"""How large a GGUF file will be, before any of it is made: ours, or llama-quantize's of some preset."""

from collections.abc import Collection, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from weakref import WeakKeyDictionary

from qworkbench.formats.common.spec import Contents
from qworkbench.formats.gguf.architectures import ROPE_FACTORS, rope_factors, tensor_names
from qworkbench.formats.gguf.writer import add_keys, file_keys, is_matrix, model_keys
from qworkbench.grids import Scheme
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.structure.blocks import Layer
from qworkbench.recipe.presets import PRESETS, Place, preset_grid

ALIGNMENT = 32  # every tensor starts at a multiple of this
LARGE_BLOCKS = 80  # by which llama.cpp knows a model of the 70B class

# Writing out a vocabulary takes seconds, and a form makes a plan for every change.
_key_bytes: WeakKeyDictionary[Any, tuple[object, int]] = WeakKeyDictionary()


def other_bytes(loaded: LoadedModel, layers: Collection[Layer]) -> int:
    """The keys, the list of tensors, the padding, and each tensor that is not one of these layers."""
    total = _bytes_of_keys(loaded) + ALIGNMENT
    for name, dimensions, size in _tensors(loaded, layers):
        total += 8 + len(name) + 4 + 8 * dimensions + 4 + 8 + size  # its name, shape, type and place, and itself
    return total


def preset_contents(loaded: LoadedModel, layers: Collection[Layer]) -> dict[str, Contents]:
    """What each of llama-quantize's presets would make of these layers, the embeddings and the head among them."""
    config, name_of = loaded.model.config, tensor_names(loaded.model.config)
    sharing = config.num_attention_heads // getattr(config, "num_key_value_heads", config.num_attention_heads)
    blocks, tied, places = config.num_hidden_layers, not any(layer.role == "head" for layer in layers), {}
    for layer in layers:
        *start, kind, _ = name_of(f"{layer.name}.weight").split(".")
        kind, block = "output" if layer.role and tied else kind, int(start[1]) if start else 0
        places[layer] = Place(kind, layer.inputs, block, blocks, sharing >= 4, blocks == LARGE_BLOCKS and sharing > 1)
    return {
        preset: {layer: Scheme.of_grid(grid) for layer, place in places.items() if (grid := preset_grid(preset, place))}
        for preset in PRESETS
    }


def _tensors(loaded: LoadedModel, layers: Collection[Layer]) -> Iterator[tuple[str, int, int]]:
    """Each one's name, dimensions and padded bytes. Of the `layers`, only the padding counts."""
    name_of, packed = tensor_names(loaded.model.config), {f"{layer.name}.weight": layer for layer in layers}
    for key, layer in packed.items():
        yield name_of(key), 2, ALIGNMENT if layer.outputs % 16 else 0  # a row has an even number of bytes
    floats = {name_of(key): tensor for key, tensor in loaded.model.named_parameters() if key not in packed}
    factors = rope_factors(loaded.model.config)
    for name, tensor in (floats | ({} if factors is None else {ROPE_FACTORS: factors})).items():
        size = tensor.numel() * (loaded.stored_dtype.itemsize if is_matrix(name, tensor) else 4)
        yield name, tensor.dim(), size + -size % ALIGNMENT


def _bytes_of_keys(loaded: LoadedModel) -> int:
    from gguf import GGUFWriter

    tokenizer = loaded.tokenizer
    state = loaded.name, len(tokenizer), str(tokenizer.chat_template), loaded.model.generation_config.to_dict()
    if _key_bytes.get(tokenizer, (None,))[0] != state:
        with TemporaryDirectory() as folder:
            writer = GGUFWriter(path := Path(folder) / "keys.gguf", loaded.model.config.model_type)
            add_keys(writer, model_keys(loaded, 0) | file_keys(loaded)[0])
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.close()
            _key_bytes[tokenizer] = state, path.stat().st_size
    return _key_bytes[tokenizer][1]
