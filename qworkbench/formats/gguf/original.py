"""A GGUF file of floats, as the original of a study."""

from functools import partial
from os import PathLike
from pathlib import Path

from qworkbench.formats.common.shards import needed_file
from qworkbench.formats.gguf.parts import whole_name
from qworkbench.formats.gguf.reader import explaining, find_gguf, read_contents, skeleton_of, unplaced_model
from qworkbench.formats.gguf.tensors import DTYPES
from qworkbench.models.loading.original import FloatFile, quantized_already


def float_gguf(where: str | PathLike[str]) -> FloatFile | None:
    if not (found := find_gguf(where)):
        return None
    source, name = found
    metadata, entries = read_contents(source, name)
    if any(entry.type not in DTYPES for entry in entries.values()):
        raise quantized_already(name)
    path = needed_file(source, name)
    with explaining(path):
        skeleton = skeleton_of(metadata, dict(entries))
    largest = max(entries.values(), key=lambda entry: entry.size)
    commit = path.parents[name.count("/")].name  # the hub's cache names its folders so
    location = str(path) if source.folder else f"{source.repository}@{commit}/{name}"
    read = partial(unplaced_model, source, name, metadata, entries)
    return FloatFile(Path(whole_name(name)).stem, location, skeleton, DTYPES[largest.type], read)
