"""How large a checkpoint's safetensors files will be, before any of it is made."""

import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch

from qworkbench.formats.common.shards import SHARD_BYTES
from qworkbench.formats.common.spec import CheckpointSpec
from qworkbench.grids.common.qparams import min_max_qparams
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.structure.experts import file_name

if TYPE_CHECKING:
    from qworkbench.formats.common.packed import PackedFormat

BYTES_PER_SHARD = 64  # the header's length, its braces, its note of the framework, and padding


def other_bytes(format: "PackedFormat", loaded: LoadedModel, spec: CheckpointSpec) -> int:
    """The headers, and each tensor but the codes and scales of `spec.layers`. It errs on the high side."""
    furthest, total = loaded.stored_bytes, 0
    for name, shape, size in _tensors(format, loaded, spec):
        entry = {
            file_name(name, spec.config.model_type): {"dtype": "BF16", "shape": shape, "data_offsets": [furthest] * 2}
        }
        total += size + len(json.dumps(entry, separators=(",", ":")))
    return total + BYTES_PER_SHARD * (2 + 2 * furthest // SHARD_BYTES)


def _tensors(
    format: "PackedFormat", loaded: LoadedModel, spec: CheckpointSpec
) -> Iterator[tuple[str, Sequence[int], int]]:
    """Each one's name, shape and bytes. Those that `layer_bytes` counts have none here."""
    packed, seen = {f"{layer.name}.weight" for layer in spec.layers}, set[int]()
    for name, tensor in loaded.model.state_dict(keep_vars=True).items():
        if name not in packed and id(tensor) not in seen:
            dtype = loaded.stored_dtype if isinstance(tensor, torch.nn.Parameter) else tensor.dtype
            yield name, tensor.shape, tensor.numel() * dtype.itemsize
        seen.add(id(tensor))
    yield from ((name, tensor.shape, tensor.nbytes) for name, tensor in loaded.unused.items())

    parts = {}
    for layer, scheme in spec.layers.items():
        if (key := (scheme, rounding := spec.roundings.get(layer.name))) not in parts:
            W = torch.ones(32, 32 * (scheme.group_size or 1), dtype=torch.float32)
            parts[key] = format.encode(min_max_qparams(W, scheme, spec.dtype).round(W), rounding)
        for part, tensor in parts[key].items():
            yield f"{layer.name}.{part}", (layer.outputs, layer.inputs), tensor.nbytes if tensor.numel() == 1 else 0
