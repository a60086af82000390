"""A checkpoint's safetensors files: written a few layers at a time, and found without trusting their index."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from qworkbench.core.errors import CheckpointError, first_line
from qworkbench.core.files import is_bare_name
from qworkbench.core.watching import reported
from qworkbench.hardware.memory_maps import mapped_tensors, release_pages
from qworkbench.models.loading.file_checks import check_weights, read_index
from qworkbench.models.loading.source import Source, in_library

SHARD_BYTES = 256 * 2**20
# transformers looks only for "model", and vLLM takes any name. So weights that the one would misread go by this.
UNSEEN_STEM = "weights"
FETCH_AGAIN = "Copy or save the checkpoint again."


def write_shards(
    model: PreTrainedModel,
    parts: Iterable[Mapping[str, Tensor]],
    unused: Mapping[str, Tensor],
    folder: Path,
    stem: str,
    old_names: bool,
) -> list[Path]:
    """Only one shard is in memory at a time, and each part lies whole in one shard.

    `model` supplies the config and any code. With `old_names`, tensors get the names that its family has on disk.
    The `unused` ones have those already.
    """
    drafts: list[Path] = []
    for shard in _shards(reported(parts, "Writing", sum(1 for _ in model.parameters()))):
        with in_library():  # a variant's own method refuses, on purpose
            type(model).save_pretrained(model, folder, state_dict=shard, save_original_format=old_names)
        drafts.append((folder / "model.safetensors").rename(folder / f"{len(drafts)}.draft"))
        shard.clear()
    for shard in _shards({name: tensor} for name, tensor in unused.items()) if unused else ():
        drafts.append(folder / f"{len(drafts)}.draft")
        save_file(shard, drafts[-1], {"format": "pt"})
    if len(drafts) == 1:
        return [drafts[0].rename(folder / f"{stem}.safetensors")]
    paths = [d.rename(folder / f"{stem}-{n:05}-of-{len(drafts):05}.safetensors") for n, d in enumerate(drafts, 1)]
    weight_map: dict[str, str] = {}
    for path in paths:
        with safe_open(path, "pt") as file:
            weight_map |= dict.fromkeys(file.keys(), path.name)
    index = {"metadata": {"total_size": sum(path.stat().st_size for path in paths)}, "weight_map": weight_map}
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
    return paths


def _shards(parts: Iterable[Mapping[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    held, filled = set[int](), 0
    for part in parts:
        size = sum(tensor.nbytes for tensor in part.values())
        if shard and filled + size > SHARD_BYTES:
            yield shard
            shard, held, filled = {}, set(), 0
        for name, tensor in part.items():
            tensor = tensor.cpu().contiguous()
            # Layers that were solved together may share a tensor, such as their order, and a file cannot.
            shard[name] = tensor.clone() if tensor.data_ptr() in held else tensor
            held.add(shard[name].data_ptr())
        filled += size
        release_pages()
    yield shard


def shard_paths(source: Source, stems: Sequence[str]) -> list[Path]:
    """The files of the first stem that has any."""
    for stem in filter(is_bare_name, stems):
        if index := source.file(f"{stem}.safetensors.index.json"):
            return [needed_file(source, name) for name in read_index(index, source.name)[0]]
        if path := source.file(f"{stem}.safetensors"):
            return [path]
    raise CheckpointError(
        f"{source.name} has no file {stems[0]}.safetensors.",
        f"{FETCH_AGAIN} Packed weights are not read from a pickle (.bin or .pt).",
    )


def by_layer(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, dict[str, Tensor]]:
    """Each module's tensors, under their own short names."""
    owners: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors:
        owner, _, name = key.rpartition(".")
        owners.setdefault(owner, {})[name] = tensor
    return owners


def needed_file(source: Source, name: str) -> Path:
    if (path := source.file(name)) is None:
        raise CheckpointError(f"{source.name} has no file {name}.", FETCH_AGAIN)
    return path


def read_shard(path: Path) -> dict[str, Tensor]:
    """The tensors are views of the file, and take memory only as they are read."""
    try:
        check_weights(path, path.parent.name)
        return mapped_tensors(path)
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is damaged: {first_line(error)}.", FETCH_AGAIN) from error
