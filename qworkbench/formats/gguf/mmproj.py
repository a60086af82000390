"""The mmproj file, in which llama.cpp takes a vision tower and its projector. They stay in float."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from qworkbench.core.errors import ModelError
from qworkbench.formats.common.tensors import expect
from qworkbench.formats.gguf.blocks import FLOAT_TYPES
from qworkbench.formats.gguf.header import read_header
from qworkbench.formats.gguf.writer import add_keys
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.loading.source import has_vision

ALIGNMENT = 32
PREFIX = "mmproj-"
_ACTIVATIONS = {"gelu_pytorch_tanh": "clip.use_gelu", "silu": "clip.use_silu"}


@dataclass(frozen=True)
class Projector:
    """What joins a SigLIP tower to a language model.

    kind: llama.cpp's name for it. tower: the tower's path in the base model.
    tensors: llama.cpp's name for each of its own parameters.
    merged: from the config, how many patches along each side make one token.
    """

    kind: str
    tower: str
    tensors: Mapping[str, str]
    merged: Callable[[Any], int]


_GEMMA_GAIN = "mm.soft_emb_norm.weight"  # Gemma's norms multiply by 1 + their weight, and llama.cpp's by the weight
_IDEFICS = Projector(
    "idefics3",
    "vision_model",
    {"connector.modality_projection.proj.weight": "mm.model.fc.weight"},
    lambda config: config.scale_factor,
)
PROJECTORS = {
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS,
    "gemma3": Projector(
        "gemma3",
        "vision_tower",
        {
            "multi_modal_projector.mm_input_projection_weight": "mm.input_projection.weight",
            "multi_modal_projector.mm_soft_emb_norm.weight": _GEMMA_GAIN,
        },
        lambda c: c.vision_config.image_size // c.vision_config.patch_size // math.isqrt(c.mm_tokens_per_image),
    ),
}


def write_mmproj(loaded: LoadedModel, folder: Path, stem: str) -> list[str]:
    """Returns a notice if the model has a tower that cannot be written."""
    if not has_vision(loaded.model.config):
        return []
    if why := _obstacle(loaded):
        return [f"There is no mmproj file, so llama.cpp reads only text with this model. {why}"]
    path, tensors = folder / f"{PREFIX}{stem}.gguf", _tensors(loaded)
    writer = _begun(loaded, path)
    try:
        for name, tensor in tensors.items():
            writer.write_tensor_data(_as_stored(name, tensor, loaded).numpy())
    finally:
        writer.close()
    for name, entry in read_header(path)[1].items():
        expect(torch.equal(entry.read(), _as_stored(name, tensors[name], loaded)), name)
    return []


def mmproj_bytes(loaded: LoadedModel) -> int:
    """The size of the file, or 0 if there will be none."""
    if not has_vision(loaded.model.config) or _obstacle(loaded):
        return 0
    with TemporaryDirectory() as folder:
        _begun(loaded, path := Path(folder) / "header.gguf").close()
        sizes = [path.stat().st_size]
    sizes += [tensor.numel() * _dtype(name, tensor, loaded).itemsize for name, tensor in _tensors(loaded).items()]
    return sum(size + -size % ALIGNMENT for size in sizes)


def _obstacle(loaded: LoadedModel) -> str:
    config = loaded.model.config
    if config.model_type not in PROJECTORS:
        return f"One is written for {', '.join(PROJECTORS)}, and this is a {config.model_type}."
    tower = config.vision_config
    # llama.cpp tells the two layers of an MLP apart by their shapes.
    if tower.hidden_act not in _ACTIVATIONS or tower.intermediate_size == tower.hidden_size:
        return "It cannot run the MLP of this tower."
    try:
        loaded.processor  # noqa: B018  (it says how pixels are normalized)
    except ModelError as error:
        return str(error)
    return ""


def _begun(loaded: LoadedModel, path: Path) -> Any:
    """A writer that has written all but the tensors' data."""
    from gguf import GGMLQuantizationType, GGUFWriter

    writer = GGUFWriter(path, "clip")
    general = {"type": "mmproj", "name": loaded.name, "file_type": FLOAT_TYPES[loaded.stored_dtype][1]}
    add_keys(writer, {f"general.{key}": value for key, value in general.items()})
    add_keys(writer, _keys(loaded.model.config, loaded.processor.image_processor))
    for name, tensor in _tensors(loaded).items():
        dtype = _dtype(name, tensor, loaded)
        number, size = GGMLQuantizationType(FLOAT_TYPES[dtype][0]), tensor.numel() * dtype.itemsize
        writer.add_tensor_info(name, tuple(tensor.shape), np.dtype(np.float32), size, number)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    return writer


def _keys(config: PreTrainedConfig, pixels: Any) -> dict[str, Any]:
    tower, projector = config.vision_config, PROJECTORS[config.model_type]
    vision = {
        "image_size": tower.image_size,
        "patch_size": tower.patch_size,
        "embedding_length": tower.hidden_size,
        "feed_forward_length": tower.intermediate_size,
        "block_count": tower.num_hidden_layers,
        "attention.head_count": tower.num_attention_heads,
        "attention.layer_norm_epsilon": float(tower.layer_norm_eps),
        "projection_dim": config.get_text_config().hidden_size,
        "projector.scale_factor": projector.merged(config),
        "image_mean": [float(value) for value in np.broadcast_to(pixels.image_mean, 3)],
        "image_std": [float(value) for value in np.broadcast_to(pixels.image_std, 3)],
    }
    if longest := pixels.size.get("longest_edge"):  # an image is scaled to this, and then cut into tiles
        vision["preproc_image_size"] = longest if pixels.do_image_splitting else tower.image_size
    keys = {
        "clip.has_vision_encoder": True,
        "clip.projector_type": projector.kind,
        _ACTIVATIONS[tower.hidden_act]: True,
    }
    return keys | {f"clip.vision.{key}": value for key, value in vision.items()}


def _tensors(loaded: LoadedModel) -> dict[str, Tensor]:
    """By llama.cpp's names. SigLIP's pooling head, which a language model never reads, is left out."""
    from gguf import MODEL_ARCH, get_tensor_name_map

    config, model = loaded.model.config, loaded.model.base_model
    projector = PROJECTORS[config.model_type]
    names = get_tensor_name_map(MODEL_ARCH.MMPROJ, config.vision_config.num_hidden_layers)
    tensors: dict[str, Tensor] = {theirs: model.get_parameter(ours) for ours, theirs in projector.tensors.items()}
    for key, parameter in model.get_submodule(projector.tower).named_parameters():
        if not (key := key.removeprefix("vision_model.")).startswith("head."):
            tensors[str(names.get_name(f"vision_tower.vision_model.{key}", (".weight", ".bias")))] = parameter
    return tensors


def _dtype(name: str, tensor: Tensor, loaded: LoadedModel) -> torch.dtype:
    """llama.cpp multiplies by these in 16 bits. The others it adds, transposes or convolves with, in float32."""
    return loaded.stored_dtype if tensor.dim() == 2 and name.startswith(("v.blk.", "mm.model.")) else torch.float32


def _as_stored(name: str, tensor: Tensor, loaded: LoadedModel) -> Tensor:
    """Its bytes."""
    tensor = tensor.detach().to("cpu", _dtype(name, tensor, loaded))
    return (tensor + 1 if name == _GEMMA_GAIN else tensor).contiguous().view(torch.uint8)
