"""Changes of basis. A transform hands a layer X A in place of X, and gives it W A⁻ᵀ to make up for that."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qworkbench.core.record import stored


@stored("Scaling")
@dataclass(frozen=True, eq=False)
class Scaling:
    """Divides each channel by its own t. A t of 0 stands for a channel that is always 0."""

    t: Tensor

    def apply(self, x: Tensor) -> Tensor:
        t = self.t.to(x)
        return torch.where(t == 0, 0, x / t)

    def undo(self, x: Tensor) -> Tensor:
        return x * self.t.to(x)

    reader = undo


@stored("Rotation")
@dataclass(frozen=True, eq=False)
class Rotation:
    """Mixes channels by an orthogonal matrix: each run of len(matrix) channels that are `stride` apart."""

    matrix: Tensor
    stride: int = 1

    def apply(self, x: Tensor) -> Tensor:
        return self._times(x, self.matrix.to(x))

    def undo(self, x: Tensor) -> Tensor:
        return self._times(x, self.matrix.to(x).T)

    reader = apply  # for an orthogonal A, A⁻ᵀ = A

    def _times(self, x: Tensor, matrix: Tensor) -> Tensor:
        if self.stride == 1:
            return (x.reshape(-1, len(matrix)) @ matrix).view(x.shape)
        return (matrix.T @ x.reshape(-1, len(matrix), self.stride)).view(x.shape)


@stored("OnPart")
@dataclass(frozen=True, eq=False)
class OnPart:
    """A rotation of some channels only, such as the values of a layer that also makes queries and keys."""

    channels: Tensor
    rotation: "Basis"

    def apply(self, x: Tensor) -> Tensor:
        channels = self.channels.to(x.device)
        return x.index_copy(-1, channels, self.rotation.apply(x[..., channels]))

    def undo(self, x: Tensor) -> Tensor:
        channels = self.channels.to(x.device)
        return x.index_copy(-1, channels, self.rotation.undo(x[..., channels]))

    reader = apply


@stored("Basis")
@dataclass(frozen=True)
class Basis:
    """Several changes, one after another, all along the last axis. With none, it changes nothing."""

    steps: tuple[Scaling | Rotation | OnPart, ...] = ()

    def then(self, other: "Basis") -> "Basis":
        return Basis(self.steps + other.steps)

    def apply(self, x: Tensor) -> Tensor:
        for step in self.steps:
            x = step.apply(x)
        return x

    def undo(self, x: Tensor) -> Tensor:
        for step in reversed(self.steps):
            x = step.undo(x)
        return x

    def reader(self, W: Tensor) -> Tensor:
        """The weights that give W's output from an input in this basis."""
        for step in self.steps:
            W = step.reader(W)
        return W

    def writer(self, W: Tensor) -> Tensor:
        """The weights that give W's output in this basis."""
        return self.apply(W.T).T
