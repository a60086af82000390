"""A checkpoint's safetensors files: written a few layers at a time, and found without trusting their index."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedModel

from qworkbench.errors import CheckpointError, first_line
from qworkbench.files import read_json
from qworkbench.models.source import Source, in_library

SHARD_BYTES = 256 * 2**20
MOST_INDEX_BYTES = 64 * 2**20
MOST_SHARDS = 20_000
FETCH_AGAIN = "Copy or save the checkpoint again."


def write_shards(
    model: PreTrainedModel, parts: Iterable[Mapping[str, Tensor]], folder: Path, stem: str, old_names: bool
) -> list[Path]:
    """Only one shard is in memory at a time, and each part lies whole in one shard.

    `model` supplies the config and any code. With `old_names`, tensors get the names that its family has on disk.
    """
    drafts: list[Path] = []
    for shard in _shards(parts):
        with in_library():  # a variant's own method refuses, on purpose
            type(model).save_pretrained(model, folder, state_dict=shard, save_original_format=old_names)
        drafts.append((folder / "model.safetensors").rename(folder / f"{len(drafts)}.draft"))
        shard.clear()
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
    filled = 0
    for part in parts:
        size = sum(tensor.nbytes for tensor in part.values())
        if shard and filled + size > SHARD_BYTES:
            yield shard
            shard, filled = {}, 0
        shard |= {name: tensor.cpu().contiguous() for name, tensor in part.items()}
        filled += size
    yield shard


def indexed_names(source: Source, stem: str = "model") -> list[str] | None:
    """The files that the index lists, or None if there is no index."""
    if (index := source.file(f"{stem}.safetensors.index.json")) is None:
        return None
    if index.stat().st_size > MOST_INDEX_BYTES:
        raise CheckpointError(f"{index} is larger than the limit of {MOST_INDEX_BYTES // 2**20} MiB.", FETCH_AGAIN)
    try:
        names = sorted(set(read_json(index)["weight_map"].values()))
    except (KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{index} does not list the weights.", FETCH_AGAIN) from error
    if len(names) > MOST_SHARDS:
        raise CheckpointError(f"{index} lists more than the limit of {MOST_SHARDS:,} files.", FETCH_AGAIN)
    for name in names:
        if not _is_plain(name) or not name.endswith(".safetensors"):
            raise CheckpointError(f"{source.name} has no file {name} among its safetensors files.", FETCH_AGAIN)
    return names


def shard_paths(source: Source, stems: Iterable[str]) -> list[Path]:
    """The files of the first stem that has any."""
    stems = [stem for stem in stems if _is_plain(stem)]
    for stem in stems:
        if names := indexed_names(source, stem):
            return [needed_file(source, name) for name in names]
        if path := source.file(f"{stem}.safetensors"):
            return [path]
    raise CheckpointError(
        f"{source.name} has no file {stems[0]}.safetensors.",
        f"{FETCH_AGAIN} Pickled weights (.bin or .pt) are not read, since they can run code.",
    )


def needed_file(source: Source, name: str) -> Path:
    if (path := source.file(name)) is None:
        raise CheckpointError(f"{source.name} has no file {name}.", FETCH_AGAIN)
    return path


def read_shard(path: Path) -> dict[str, Tensor]:
    """The tensors are views of the file, and take memory only as they are read."""
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is damaged: {first_line(error)}.", FETCH_AGAIN) from error


def _is_plain(name: object) -> bool:
    """Whether it names something inside the folder, on any system."""
    return isinstance(name, str) and 0 < len(name) < 200 and not any(mark in name for mark in "/\\:\0")
