"""Tell whether a model is still the one that a study's variants were made from."""

import hashlib
import json
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from qworkbench.hardware.devices import at_once
from qworkbench.hardware.memory_maps import check_unchanged, is_mapped, raw, release_pages
from qworkbench.models.hooks import is_patched

ROWS_AT_ONCE = 1024
CACHED_VALUES = 2**16  # as many as stay in a CPU's cache between two sums
# Settings that change what a model computes, and not the shapes of its weights.
_MATTERS = re.compile(r"eps|rope|rotary|sliding_window|hidden_act|activation|heads|softcap|scal|multiplier")


@dataclass(frozen=True)
class Fingerprint:
    weights: str
    settings: Mapping[str, Any]

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Fingerprint":
        """It is the same on any device, and whether or not the weights were widened."""
        check_unchanged(model.parameters())
        digest = hashlib.sha256()
        for _, parameter in sorted(model.named_parameters(), key=lambda item: item[0]):
            for rows in (
                parameter.detach().reshape(-1, parameter.shape[-1] if parameter.dim() else 1).split(ROWS_AT_ONCE)
            ):
                # Sums of integers do not depend on their order, and are far quicker than hashing every value.
                bits = rows.float().contiguous().view(torch.int32) >> 13
                for axis in (0, 1):
                    digest.update(bits.sum(axis, dtype=torch.int32).cpu().numpy().tobytes())
            release_pages()
        settings = dict(_flattened(model.config.to_dict(), ""))
        return cls(digest.hexdigest(), {key: value for key, value in settings.items() if _MATTERS.search(key)})

    def difference(self, other: "Fingerprint") -> str | None:
        """Only settings that both have are compared, since transformers adds and renames them."""
        changed = (key for key, value in self.settings.items() if other.settings.get(key, value) != value)
        return "its weights" if self.weights != other.weights else next(changed, None)


def checksum(model: PreTrainedModel) -> str:
    """The same for as long as the model computes the same. Nobody can tell that of one with a user's own code in it."""
    if any(is_patched(module, trusted=("qworkbench.",)) for module in model.modules()):
        return secrets.token_hex(8)
    settings = {key: value for key, value in _flattened(model.config.to_dict(), "") if _MATTERS.search(key)}
    kinds = [type(module).__name__ for module in model.modules()]
    digest = hashlib.sha256(repr((model.device.type, model.dtype, sorted(settings.items()), kinds)).encode())
    for tensor in chain(model.parameters(), model.buffers()):
        if tensor.numel() and not is_mapped(tensor):  # an edit of a file's view does not last
            digest.update(_sums(tensor))
    return digest.hexdigest()[:16]


def _sums(tensor: Tensor) -> bytes:
    """Of each row's bits and each column's. They are taken on the tensor's device, far quicker than a hash."""
    bits = torch.atleast_2d(tensor.detach()).flatten(1).contiguous().view(getattr(torch, f"int{8 * tensor.itemsize}"))
    at_a_time = max(1, at_once(CACHED_VALUES, bits.device, growth=4) // bits.shape[1])
    parts = (part.long() for part in bits.split(at_a_time))
    rows, columns = zip(*((part.sum(1), part.sum(0)) for part in parts), strict=True)
    return bytes(raw(torch.cat([*rows, sum(columns[1:], columns[0])])))


def exact_digest(model: PreTrainedModel, tick: Callable[[float], None]) -> str:
    """A hash of every bit of every weight, and of the config. It is slower than a fingerprint, and misses nothing."""
    settings = {key: value for key, value in model.config.to_dict().items() if key != "_name_or_path"}
    digest, tensors = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode()), model.state_dict()
    for done, (name, tensor) in enumerate(tensors.items()):
        tick(done / len(tensors))
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        digest.update(raw(tensor))
        release_pages()
    return digest.hexdigest()


def _flattened(settings: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        elif isinstance(value, int | float | str):
            yield f"{prefix}{key}", value
