"""A block's parameters as plain float32 tensors, to be scaled and rotated, tried out, and only then put back."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.func import functional_call

from qworkbench.core.errors import NumericalError
from qworkbench.models.hooks import rows
from qworkbench.models.structure.bases import Bases
from qworkbench.models.structure.basis import Basis, Scaling
from qworkbench.models.structure.blocks import Block, Layer
from qworkbench.models.structure.catcher import Call
from qworkbench.models.structure.folds import Fold, likely_folds

# In float32, a right transform is off by about 1e-6, and a wrong one by 1e-1.
TOLERANCE = 2e-3


@dataclass(frozen=True)
class Probe:
    """A few tokens' stream entering a block, the call to it, and the stream that the original gives."""

    call: Call
    entering: Tensor
    leaving: Tensor


class BlockEdit:
    """`tensors` has each layer's weight as (outputs, inputs). Every change makes new tensors, so the original's
    storage is never written to, and gradients can flow through a change."""

    def __init__(self, block: Block, module: nn.Module) -> None:
        self.block = block
        self.module = module
        self._transposed = {f"{layer.projection}.weight" for layer in block.layers if layer.conv1d}
        self.tensors = self._flipped({name: p.detach().float() for name, p in module.named_parameters()})
        self._unchanged = dict(self.tensors)
        self._changes: list[tuple[Layer, str, Basis]] = []

    def copy(self) -> "BlockEdit":
        other = copy.copy(self)
        other.tensors, other._changes = dict(self.tensors), list(self._changes)
        return other

    def weight(self, layer: Layer) -> Tensor:
        return self.tensors[f"{layer.projection}.weight"]

    def set_weight(self, layer: Layer, W: Tensor) -> None:
        self.tensors[f"{layer.projection}.weight"] = W

    def layer(self, projection: str) -> Layer:
        return next(layer for layer in self.block.layers if layer.projection == projection)

    def change_input(self, layer: Layer, basis: Basis) -> None:
        self.set_weight(layer, basis.reader(self.weight(layer)))
        self._changes.append((layer, "inputs", basis))

    def change_output(self, layer: Layer, basis: Basis) -> None:
        self.set_weight(layer, basis.writer(self.weight(layer)))
        self.change_bias(layer.projection, basis)
        self._changes.append((layer, "outputs", basis))

    def change_bias(self, module: str, basis: Basis) -> None:
        if (name := f"{module}.bias") in self.tensors:
            self.tensors[name] = basis.apply(self.tensors[name])

    def fold(self, fold: Fold, t: Tensor) -> None:
        """Divide the linear group's input by t, and multiply its weights by t."""
        for layer in fold.linear_group.layers:
            self.change_input(layer, Basis((Scaling(t),)))
        name = f"{fold.producer}.weight"
        by_row = t.new_ones(len(self.tensors[name])).scatter_reduce(0, fold.rows, t, "mean", include_self=False)
        basis = Basis((Scaling(by_row),))
        if fold.gain_offset is None:
            self.change_output(self.layer(fold.producer), basis)
        else:
            self.tensors[name] = basis.apply(self.tensors[name] + fold.gain_offset) - fold.gain_offset
            self.change_bias(fold.producer, basis)

    def storable(self, fold: Fold, t: Tensor, dtype: torch.dtype) -> Tensor:
        """The t nearest to this one that leaves a norm with a weight that `dtype` holds exactly."""
        if fold.gain_offset is None:
            return t
        gain = self.tensors[f"{fold.producer}.weight"] + fold.gain_offset
        stored = (gain / t - fold.gain_offset).to(dtype).float() + fold.gain_offset
        return torch.where((stored != 0) & stored.isfinite(), gain / stored, 1.0)

    def run(self, call: Call, stream: Tensor) -> Tensor:
        """The block's output as it would be with these tensors. It computes in the stream's dtype."""
        parameters = {name: tensor.to(stream.dtype) for name, tensor in self._flipped(self.tensors).items()}
        return call(lambda *args, **kwargs: functional_call(self.module, parameters, args, kwargs), stream)

    def keeps_function(self, probe: Probe) -> bool:
        return same_function(self.run(probe.call, probe.entering), probe.leaving, probe.entering)

    def prove(self, probe: Probe, method: str) -> None:
        if not self.keeps_function(probe):
            raise unproved(method, self.block.path)

    def folds(self, probe: Probe, head_size: int) -> list[Fold]:
        """At most one for each linear group: the first that survives a trial with random scales."""
        generator = torch.Generator().manual_seed(0)
        found = {}
        for fold in likely_folds(self.block, self.module, head_size):
            if fold.linear_group not in found:
                trial = self.copy()
                log_t = 2 * torch.rand(len(fold.rows), generator=generator, dtype=torch.float32) - 1
                trial.fold(fold, fold.share(log_t.exp().to(fold.rows.device)))
                if trial.keeps_function(probe):
                    found[fold.linear_group] = fold
        return list(found.values())

    def install(self, bases: Bases) -> None:
        """Put the changed tensors into the block, and the changes of basis on record."""
        for name, tensor in self._flipped(self.tensors).items():
            if self.tensors[name] is not self._unchanged[name]:
                set_parameter(self.module, name, tensor)
        for layer, side, basis in self._changes:
            record = getattr(bases, side)
            record[layer.name] = record.get(layer.name, Basis()).then(basis)

    def _flipped(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor.T if name in self._transposed else tensor for name, tensor in tensors.items()}


def set_parameter(module: nn.Module, name: str, value: Tensor, dtype: torch.dtype | None = None) -> None:
    """A new Parameter, by default in the old one's dtype. The old one's storage belongs to the original."""
    path, _, attribute = name.rpartition(".")
    data = value.detach().to(dtype or module.get_parameter(name).dtype).contiguous()
    setattr(module.get_submodule(path), attribute, nn.Parameter(data, requires_grad=False))


def same_function(found: Tensor, expected: Tensor, entering: Tensor | None = None) -> bool:
    """For every token, the error is tiny beside what was added to `entering`, or at the level of float32's noise."""
    added = rows(expected if entering is None else expected - entering)
    allowed = TOLERANCE * added.norm(dim=1) + 1e-5 * rows(expected).norm(dim=1)
    return bool((rows(found - expected).norm(dim=1) <= allowed).all())


def unproved(method: str, where: str) -> NumericalError:
    return NumericalError(
        f"Before anything was rounded, {method!r} changed what {where} computes, so the job was stopped.",
        f"This model's layout is not one that {method!r} can transform. Leave it out of the method.",
    )
