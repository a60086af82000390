"""The rounded weights as an ordinary float checkpoint. Anything reads it, and it saves no space."""

import torch

from qworkbench.formats.format import Format
from qworkbench.grids.scheme import Scheme
from qworkbench.models.structure.blocks import Layer


class Dense(Format):
    name = "dense"
    summary = "Simulated: the rounded weights as ordinary floats, at the original's size"
    kind = "simulated"

    def layer_bytes(self, layer: Layer, scheme: Scheme, dtype: torch.dtype) -> int:
        return layer.outputs * layer.inputs * dtype.itemsize


DENSE = Dense()
