"""Our frozen dataclasses as JSON, with their arrays in one safetensors file beside it.

Only the classes in KNOWN are ever built from a file. Their names and fields are a stored format: to change one,
raise `study.keeping.STUDY_VERSION` and migrate the old.
"""

import json
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qworkbench.data import calibration_set, conversations
from qworkbench.formats.declared import DeclaredRounding
from qworkbench.formats.provenance import Provenance
from qworkbench.grids.activations import Rounding
from qworkbench.grids.scheme import Scheme
from qworkbench.layers.simulation import Preparation
from qworkbench.models.structure.bases import Bases
from qworkbench.models.structure.basis import Basis, OnPart, Rotation, Scaling
from qworkbench.recipe import Recipe
from qworkbench.results import arena, budget, layers, microscope, perplexity, speed, tokens
from qworkbench.results.selection import Selection
from qworkbench.results.sensitivity import Sensitivity

_CLASSES: list[Any] = [
    *(Provenance, Scheme, Bases, Basis, Scaling, Rotation, OnPart, Selection, Sensitivity),
    *(Rounding, DeclaredRounding, Preparation),
    *(arena.Match, arena.Vote, arena.Partings, budget.Allocation, budget.Point, budget.Frontier),
    *(calibration_set.Calibration, calibration_set.ChannelSizes, calibration_set.Activations),
    *(calibration_set.CurvePoint, calibration_set.CalibrationCurve, conversations.Reply, conversations.Replies),
    *(layers.VariantErrors, layers.LayerErrors, perplexity.Protocol, perplexity.Score, perplexity.Scores),
    *(microscope.GroupRounding, microscope.MethodTrial, microscope.Microscope, microscope.GptqStep),
    *(speed.Workload, speed.Timing, speed.Speeds, tokens.TokenDamage, tokens.Blame, tokens.Repair),
]
KNOWN = {kind.__name__: kind for kind in _CLASSES}


class Writer:
    """Anything but a number, a string or a sequence becomes an object with one key, which says what it is."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._seen: dict[int, tuple[str, object]] = {}  # one rotation may serve every layer

    def write(self, value: Any) -> Any:
        if isinstance(value, conversations.Content):
            return {"content": json.dumps(value.given, default=str)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, Tensor | np.ndarray):
            return {"tensor" if isinstance(value, Tensor) else "array": self._store(value)}
        if isinstance(value, Recipe):
            return {"recipe": value.to_dict()}
        if type(value) in KNOWN.values():
            return {type(value).__name__: {item.name: self.write(getattr(value, item.name)) for item in fields(value)}}
        if isinstance(value, Mapping):
            return {"mapping": {key: self.write(item) for key, item in value.items()}}
        if isinstance(value, list | tuple):
            return [self.write(item) for item in value]
        raise TypeError(f"a {type(value).__name__} cannot be stored")

    def _store(self, array: Tensor | np.ndarray) -> str:
        if id(array) not in self._seen:
            key = str(len(self.tensors))
            tensor = array.detach().cpu() if isinstance(array, Tensor) else torch.from_numpy(array.copy())
            self.tensors[key] = tensor.clone(memory_format=torch.contiguous_format)
            self._seen[id(array)] = key, array  # kept, so that its id is not given to another
        return self._seen[id(array)][0]


def read(record: Any, tensors: Mapping[str, Tensor]) -> Any:
    """Sequences come back as tuples. A damaged record raises KeyError, TypeError or ValueError."""
    if isinstance(record, list):
        return tuple(read(item, tensors) for item in record)
    if not isinstance(record, dict):
        return record
    ((kind, content),) = record.items()
    if kind in ("tensor", "array"):
        return tensors[content] if kind == "tensor" else tensors[content].numpy()
    if kind == "content":
        return conversations.Content(json.loads(content))
    if kind == "recipe":
        return Recipe(**{key: value for key, value in content.items() if key != "version"})
    items = {key: read(item, tensors) for key, item in content.items()}
    return items if kind == "mapping" else KNOWN[kind](**items)
