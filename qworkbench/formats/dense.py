"""The rounded weights as an ordinary float checkpoint. Anything reads it, and it saves no space."""

from pathlib import Path

import torch

from qworkbench.formats.common.format import FORMATS, Format
from qworkbench.formats.common.spec import CheckpointSpec
from qworkbench.formats.common.tensors import write_tensors
from qworkbench.grids.common.scheme import Scheme
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.structure.blocks import Layer


class Dense(Format):
    name = "dense"
    summary = "Simulated: the rounded weights as ordinary floats, at the original's size"
    kind = "simulated"
    rank, scatters = 20, True
    runtimes = ("transformers", "vllm")

    def layer_bytes(self, layer: Layer, scheme: Scheme, dtype: torch.dtype) -> int:
        return layer.outputs * layer.inputs * dtype.itemsize

    def is_usual(self, spec: CheckpointSpec) -> bool:
        return not spec.layers

    def write_weights(self, loaded: LoadedModel, spec: CheckpointSpec, folder: Path, hidden: bool = False) -> None:
        write_tensors(loaded, None, spec, folder, "model")


FORMATS.add(Dense())
