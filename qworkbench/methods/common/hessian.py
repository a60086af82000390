"""Summing the Hessian H = XᵀX, and factoring it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qworkbench.hardware.precision import full_float32

# H is symmetric, so only the strips on and below its diagonal are multiplied out.
STRIP = 256
# What to try, in turn, when the damping that was asked for leaves H singular.
MORE_DAMPING = (0.01, 0.1, 1.0)


class HessianSum:
    def __init__(self, width: int, device: torch.device) -> None:
        self._lower = torch.zeros(width, width, device=device, dtype=torch.float32)

    @full_float32()
    def add(self, X: Tensor) -> None:
        for start in range(0, X.shape[1], STRIP):
            end = start + STRIP
            self._lower[start:end, :end].addmm_(X[:, start:end].T, X[:, :end])

    def total(self) -> Tensor:
        """H itself, with the strips mirrored to above the diagonal."""
        for start in range(STRIP, len(self._lower), STRIP):
            self._lower[:start, start : start + STRIP] = self._lower[start : start + STRIP, :start].T
        return self._lower


@dataclass(frozen=True)
class Factor:
    """With its rows and columns in `order`, the damped H equals R Rᵀ, for an upper triangular R.

    `damping` is the one that worked. It is None if none did; R is then the identity, with which GPTQ
    rounds to nearest. The order keeps each `group` of so many neighbours together.
    """

    R: Tensor
    order: Tensor
    damping: float | None
    group: int = 1

    @property
    def importance(self) -> Tensor:
        """What a unit of squared error in each column costs, once later columns have made up for it."""
        return self.R.diagonal().square()[self.order.argsort()]


def damped(H: Tensor, damping: float) -> Tensor:
    """H + damping × mean(diag H) × I. It stands for inputs that calibration did not see."""
    result = H.clone()
    result.diagonal().add_(damping * H.diagonal().mean())
    return result


def diagonal_blocks(M: Tensor, size: int) -> Tensor:
    """(blocks, size, size)"""
    return M.reshape(-1, size, len(M) // size, size).diagonal(dim1=0, dim2=2).permute(2, 0, 1).contiguous()


def over_diagonal(M: Tensor, dim: int) -> Tensor:
    """Each row over its entry on the diagonal; or each `dim` rows over their block on it."""
    if dim == 1:
        return (M / M.diagonal()[:, None]).contiguous()
    return torch.linalg.solve_ex(diagonal_blocks(M, dim), M.reshape(-1, dim, len(M)))[0].reshape(M.shape)


def factor(
    H: Tensor, damping: float, act_order: bool = True, held_back: int = 0, dim: int = 1, group: int = 1
) -> Factor:
    """With `act_order`, the columns with the largest inputs go first, while others can still make up for them.

    The `held_back` columns with the very largest go last, for a solver that leaves them in float.
    Where one code stands for `dim` neighbours, they stay together. So does each `group`, for `group_loop`.
    """
    width = len(H)
    order = torch.arange(width, device=H.device)
    if act_order:
        order = order.view(-1, dim)[H.diagonal().view(-1, dim).sum(1).argsort(descending=True, stable=True)].flatten()
    if act_order and group > 1:
        ranks = H.diagonal().view(-1, group).sum(1).argsort(descending=True, stable=True).argsort()
        order = order[ranks[order // group].argsort(stable=True)]
    if held_back:
        last = torch.zeros_like(order).index_fill(0, H.diagonal().topk(held_back).indices, 1)
        order = order[last[order].argsort(stable=True)]
    # Cholesky gives a lower triangle. Reversing the order before and after makes it an upper one.
    backwards = order.flip(0)
    for attempt in (damping, *(more for more in MORE_DAMPING if more > damping)):
        matrix = H.index_select(0, backwards).index_select(1, backwards)
        # As `damped` does, but in place, to save a copy of H.
        diagonal = matrix.diagonal().add_(attempt * H.diagonal().mean()).clone()
        L, failed = torch.linalg.cholesky_ex(matrix)
        del matrix
        # A pivot at the level of rounding noise means singular too, though Cholesky may get through.
        if not failed and (L.diagonal().square() > 1e-6 * diagonal).all():
            return Factor(L.flip(0, 1), order, attempt, group)
    return Factor(torch.diag(H.new_ones(width)), order, None, group)
