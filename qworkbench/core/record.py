"""Dataclasses as JSON, with their arrays in one safetensors file beside it.

Only a class that is marked `@stored` is ever built from a file. Its tag and its fields are a file format, and its
Python name and module are not. A new field with a default needs nothing more. Any other change needs the next
version, and a migration from the older ones.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from qworkbench.core.registry import import_registered

Class = TypeVar("Class", bound=type)
Migration = Callable[[dict[str, Any], int], dict[str, Any]]


@dataclass(frozen=True)
class _Stored:
    kind: Any
    version: int
    migrate: Migration


_BY_TAG: dict[str, _Stored] = {}
_KEYS: dict[type, str] = {}


def stored(tag: str, version: int = 1, migrate: Migration = lambda values, version: values) -> Callable[[Class], Class]:
    """Let a dataclass be saved under `tag`. `migrate(values, version)` turns an older version's fields into today's.

    A class that is not saved field by field has `to_record`, which gives plain JSON, and `from_record`.
    """

    def register(kind: Class) -> Class:
        _BY_TAG[tag], _KEYS[kind] = _Stored(kind, version, migrate), tag if version == 1 else f"{tag}@{version}"
        return kind

    return register


class Writer:
    """Anything but a number, a string or a sequence becomes an object with one key, which says what it is."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._seen: dict[int, tuple[str, object]] = {}  # one rotation may serve every layer

    def write(self, value: Any) -> Any:
        if key := _KEYS.get(type(value)):
            if hasattr(value, "to_record"):
                return {key: value.to_record()}
            return {key: {item.name: self.write(getattr(value, item.name)) for item in fields(value)}}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, Tensor | np.ndarray):
            return {"tensor" if isinstance(value, Tensor) else "array": self._store(value)}
        if isinstance(value, Mapping) and not hasattr(value, "__dataclass_fields__"):
            return {"mapping": {key: self.write(item) for key, item in value.items()}}
        if isinstance(value, list | tuple):
            return [self.write(item) for item in value]
        raise TypeError(f"A {type(value).__name__} cannot be saved. Mark its class with @stored(tag).")

    def _store(self, array: Tensor | np.ndarray) -> str:
        if id(array) not in self._seen:
            key = str(len(self.tensors))
            tensor = array.detach().cpu() if isinstance(array, Tensor) else torch.from_numpy(array.copy())
            self.tensors[key] = tensor.clone(memory_format=torch.contiguous_format)
            self._seen[id(array)] = key, array  # kept, so that its id is not given to another
        return self._seen[id(array)][0]


def read(record: Any, tensors: Mapping[str, Tensor]) -> Any:
    """Sequences come back as tuples. A damaged or newer record raises KeyError, TypeError or ValueError."""
    if isinstance(record, list):
        return tuple(read(item, tensors) for item in record)
    if not isinstance(record, dict):
        return record
    ((key, content),) = record.items()
    if key in ("tensor", "array"):
        return tensors[content] if key == "tensor" else tensors[content].numpy()
    if key == "mapping":
        return {name: read(item, tensors) for name, item in content.items()}
    tag, _, written = key.partition("@")
    if tag not in _BY_TAG:
        import_registered()
    known, version = _BY_TAG[tag], int(written or 1)
    if version > known.version:
        raise ValueError(f"its {tag} is of version {version}, which only a newer qworkbench reads")
    if hasattr(known.kind, "from_record"):
        return known.kind.from_record(content)
    values = read({"mapping": content}, tensors)
    return known.kind(**(known.migrate(values, version) if version < known.version else values))
