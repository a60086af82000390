"""How large a GGUF file will be, before any of it is made: ours, or llama-quantize's of some preset."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from weakref import WeakKeyDictionary

from qworkbench.formats.common.spec import Contents
from qworkbench.formats.gguf import parts
from qworkbench.formats.gguf.architectures import describe, family_of, rope_tensors
from qworkbench.formats.gguf.layout import FileTensor, file_layout
from qworkbench.formats.gguf.writer import add_keys, file_keys, float_dtype, model_keys
from qworkbench.grids import Scheme
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.structure.blocks import Layer
from qworkbench.recipe.presets import PRESETS, Place, kind_of, preset_grid

ALIGNMENT = 32  # every tensor starts at a multiple of this
PART_HEADER = 160  # the most that each further file adds, with its three keys
LARGE_BLOCKS = 80  # by which llama.cpp knows a model of the 70B class

# Writing out a vocabulary takes seconds, and a form makes a plan for every change.
_key_bytes: WeakKeyDictionary[Any, tuple[object, int]] = WeakKeyDictionary()


def other_bytes(loaded: LoadedModel, layers: Collection[Layer]) -> int:
    """The keys, the list of tensors, the padding, and each tensor that is not one of these layers."""
    total = _bytes_of_keys(loaded) + ALIGNMENT
    for name, dimensions, size in _tensors(loaded, layers):
        total += 8 + len(name) + 4 + 8 * dimensions + 4 + 8 + size  # its name, shape, type and place, and itself
    if loaded.stored_bytes > parts.PART_BYTES:  # any two files in a row hold more than one can
        total += PART_HEADER * (1 + 2 * math.ceil(loaded.stored_bytes / parts.PART_BYTES))
    return total


def preset_contents(loaded: LoadedModel, layers: Collection[Layer]) -> dict[str, Contents]:
    """What each of llama-quantize's presets would make of the model, of which `layers` can be quantized here.

    It also rounds some matrices that are none of them, and gives each piece of a layer a type of its own.
    """
    keys = {key.partition(".")[2]: value for key, value in describe(loaded.model.config).items()}
    blocks, experts, shared = keys["block_count"], keys.get("expert_count", 0), keys.get("attention.head_count_kv")
    shared = shared[0] if isinstance(shared, list) else shared or keys["attention.head_count"]
    sharing = keys["attention.head_count"] // shared if shared else 0
    known, tied = {f"{la.name}.weight": la for la in layers}, not any(layer.role == "head" for layer in layers)
    tensors = sorted(((_block(t), t.name, t) for t in file_layout(loaded.model) if t.is_matrix), key=lambda t: t[:2])
    rounded = [(block, kind, tensor) for block, name, tensor in tensors if (kind := kind_of(name, tied))]
    counts, seen, places = Counter(kind for _, kind, _ in rounded), Counter[str](), {}
    for block, kind, tensor in rounded:
        inputs, large = tensor.shape[-1], blocks == LARGE_BLOCKS and sharing > 1
        place = Place(kind, inputs, block, blocks, sharing >= 4, large, experts, seen[kind], counts[kind])
        seen[kind] += 1
        for key in (names := tensor.keys or (tensor.name,)):
            layer = known.get(key) or Layer(key.removesuffix(".weight"), "", 0, 0, False)
            role = "embeddings" if "token_embd" in tensor.name else layer.role
            outputs = math.prod(tensor.shape[:-1]) // len(names)
            places[replace(layer, projection=tensor.name, outputs=outputs, inputs=inputs, role=role)] = place
    contents: dict[str, Contents] = {}
    for preset in PRESETS:  # all of a stack's experts are in one place
        schemes = {place: Scheme.of_grid(grid) for place in {*places.values()} if (grid := preset_grid(preset, place))}
        contents[preset] = {layer: schemes[place] for layer, place in places.items() if place in schemes}
    return contents


def _block(tensor: FileTensor) -> int:
    return int(found[1]) if (found := re.match(r"blk\.(\d+)", tensor.name)) else -1


def _tensors(loaded: LoadedModel, layers: Collection[Layer]) -> Iterator[tuple[str, int, int]]:
    """Each one's name, dimensions and padded bytes. Of the `layers`, only the padding counts."""
    packed = {f"{layer.name}.weight" for layer in layers}
    factors = (FileTensor(name, (), tuple(t.shape)) for name, t in rope_tensors(loaded.model.config).items())
    for tensor in (*file_layout(loaded.model), *factors):
        size = math.prod(tensor.shape) * float_dtype(tensor, loaded).itemsize
        if (*tensor.keys, tensor.name)[0] in packed:  # a row has an even number of bytes
            yield tensor.name, len(tensor.shape), ALIGNMENT if math.prod(tensor.shape[:-1]) % 16 else 0
        else:
            yield tensor.name, len(tensor.shape), size + -size % ALIGNMENT


def _bytes_of_keys(loaded: LoadedModel) -> int:
    from gguf import GGUFWriter

    tokenizer = loaded.tokenizer
    said = loaded.name, len(tokenizer), str(tokenizer.chat_template), loaded.model.generation_config.to_dict()
    state = *said, describe(loaded.model.config)
    if _key_bytes.get(tokenizer, (None,))[0] != state:
        with TemporaryDirectory() as folder:
            writer = GGUFWriter(path := Path(folder) / "keys.gguf", family_of(loaded.model.config).architecture)
            add_keys(writer, model_keys(loaded, 0) | file_keys(loaded)[0])
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.close()
            _key_bytes[tokenizer] = state, path.stat().st_size
    return _key_bytes[tokenizer][1]
