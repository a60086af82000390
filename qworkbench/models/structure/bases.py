"""The record of what transforms did, without which a variant's layers could not be set beside the original's."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor, nn
from transformers import PreTrainedModel

from qworkbench.core.record import stored
from qworkbench.models.offload import run_beside
from qworkbench.models.structure.basis import Basis


@stored("Bases")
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

    def in_original_terms(self, layer: str, variant: PreTrainedModel) -> nn.Module:
        """The variant's layer, made fit to stand in the original."""
        return _Visitor(variant, layer, self.input(layer).apply, self.output(layer).undo)

    def in_variant_terms(self, layer: str, original: PreTrainedModel) -> nn.Module:
        """The original's layer, made fit to stand in the variant."""
        return _Visitor(original, layer, self.input(layer).undo, self.output(layer).apply)


Change = Callable[[Tensor], Tensor]


class _Visitor(nn.Module):
    """A layer of another model, which may have another basis, device and dtype."""

    def __init__(self, home: PreTrainedModel, layer: str, before: Change, after: Change) -> None:
        super().__init__()
        self._run = partial(
            run_beside, home.get_submodule(layer)
        )  # not as a child, so that it is not taken for the host's
        self._device, self._dtype = home.device, home.dtype
        self._before, self._after = before, after

    def forward(self, x: Tensor) -> Tensor:
        return self._after(self._run(self._before(x.float()).to(self._device, self._dtype)).float()).to(x)
