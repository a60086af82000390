"""The record of what transforms did, without which a variant's layers could not be set beside the original's."""

from dataclasses import dataclass, field

from qworkbench.quant.basis import Basis


@dataclass
class Bases:
    """The basis of the residual stream, and by layer name, of each input and output that was changed."""

    stream: Basis = field(default_factory=Basis)
    inputs: dict[str, Basis] = field(default_factory=dict)
    outputs: dict[str, Basis] = field(default_factory=dict)

    def input(self, layer: str) -> Basis:
        return self.inputs.get(layer, Basis())

    def output(self, layer: str) -> Basis:
        return self.outputs.get(layer, Basis())
