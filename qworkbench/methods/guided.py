"""GPTQ lets later columns make up for earlier ones. This lets later *rows* do so too.

A layer's outputs are not judged one by one: the rest of the model mixes them, so an error in one can cancel
an error in another. With D the gradient of the model's loss at the layer's output, and F = DᵀD, the harm
done by an error E in the weights is about tr(Eᵀ F E H). That view is YAQA's (Tseng et al., 2025).

We solve the rows in a few parts. With F = R Rᵀ for an upper triangular R, part p aims at

    W_p + R_pp⁻ᵀ Σ_{k<p} R_kpᵀ E_k,

which is GPTQ's rule again, down the rows.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from qworkbench.grids.qparams import QuantizedWeight

# Rows in one part cannot help each other, which leaves one pair in eight unused. Each part costs a loop over columns.
PARTS = 8


def solve_in_parts(
    W: Tensor, curvatures: Sequence[Tensor], damping: float, solve: Callable[[Tensor], QuantizedWeight]
) -> QuantizedWeight:
    """W is some layers, stacked, and `curvatures` has the F of each. `solve` quantizes any of its rows.

    F is estimated from few tokens, so `damping` times its own diagonal is added to it.
    """
    layers = [_Rows(own, F, damping) for own, F in zip(W.split([len(F) for F in curvatures]), curvatures, strict=True)]
    solved = []
    for part in range(PARTS):
        aims = [layer.aim(part) for layer in layers]
        sizes = [len(aim) for aim in aims]
        if any(sizes):
            solved.append(solve(torch.cat(aims)))
            for layer, rounded in zip(layers, solved[-1].dequantize().split(sizes), strict=True):
                layer.record(part, rounded)

    numbers = torch.arange(len(W), device=W.device).split([len(F) for F in curvatures])
    visited = [
        own[layer.order[layer.part(p)]] for p in range(PARTS) for own, layer in zip(numbers, layers, strict=True)
    ]
    return QuantizedWeight.stacked(solved).rows(torch.cat(visited).argsort())


class _Rows:
    """One layer's rows, with the most harmful first, while others can still make up for them."""

    def __init__(self, W: Tensor, F: Tensor, damping: float) -> None:
        self.order = (F.diagonal() * W.square().sum(1)).argsort(descending=True, stable=True)
        self._W = W[self.order]
        self._errors = torch.zeros_like(W)
        # As in `hessian.factor`, reversing before and after Cholesky gives an upper triangle.
        backwards = self.order.flip(0)
        matrix = F[backwards][:, backwards] / F.diagonal().mean().clamp(min=1e-30)
        # The small constant gives a pivot to an output that the loss does not depend on at all.
        matrix.diagonal().mul_(1 + damping).add_(1e-3)
        self._R = torch.linalg.cholesky(matrix).flip(0, 1)

    def part(self, index: int) -> slice:
        return slice(index * len(self._W) // PARTS, (index + 1) * len(self._W) // PARTS)

    def aim(self, index: int) -> Tensor:
        own, R = self.part(index), self._R
        pushed = R[: own.start, own].T @ self._errors[: own.start]
        return self._W[own] + torch.linalg.solve_triangular(R[own, own].T, pushed, upper=False)

    def record(self, index: int, rounded: Tensor) -> None:
        self._errors[self.part(index)] = self._W[self.part(index)] - rounded
