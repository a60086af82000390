"""Orthogonal matrices that spread each channel evenly over all the others, for any width.

A Hadamard matrix does that best, since all its entries are ±1/√n. Sylvester's construction gives one for
each power of two, and Paley's for each p + 1 where p is a prime that leaves 3 when divided by 4. The
Kronecker product of two is a third, and is applied one factor at a time.
"""

import math

import torch
from torch import Tensor

from qworkbench.models.structure.basis import Basis, Rotation, Scaling

LARGEST_PALEY = 1024


def sylvester(n: int) -> Tensor:
    H = torch.ones(1, 1, dtype=torch.float32)
    while len(H) < n:
        H = torch.cat([torch.cat([H, H], 1), torch.cat([H, -H], 1)])
    return H / math.sqrt(n)


def paley(n: int) -> Tensor:
    p = n - 1
    is_square = -torch.ones(p, dtype=torch.float32)
    is_square[torch.arange(p) ** 2 % p] = 1
    H = torch.ones(n, n, dtype=torch.float32)
    H[1:, 0] = -1
    H[1:, 1:] = is_square[(torch.arange(p) - torch.arange(p)[:, None]) % p]
    return H / math.sqrt(n)


def _paley_factor(n: int) -> int | None:
    """The least factor of n that has a Paley matrix and leaves a power of two; 1 if n is one itself."""
    size = n // (n & -n)
    if size == 1:
        return 1
    while n % size == 0 and size <= LARGEST_PALEY:
        if size % 4 == 0 and all((size - 1) % k for k in range(2, math.isqrt(size) + 1)):
            return size
        size *= 2
    return None


def has_hadamard(n: int) -> bool:
    return _paley_factor(n) is not None


def mixing(n: int, generator: torch.Generator, stride: int = 1) -> Basis:
    """A rotation of each run of n channels: Hadamard if there is one, else with a random odd-sized factor."""
    if (size := _paley_factor(n)) is None:
        size = n // (n & -n)
        outer = torch.linalg.qr(torch.randn(size, size, generator=generator, dtype=torch.float32)).Q
    else:
        outer = paley(size) if size > 1 else torch.ones(1, 1, dtype=torch.float32)
    factors = [Rotation(sylvester(n // size), stride), Rotation(outer, stride * n // size)]
    return Basis(tuple(factor for factor in factors if len(factor.matrix) > 1))


def random_rotation(n: int, generator: torch.Generator) -> Basis:
    """Random signs first, so that no pattern in the channels lines up with a row of the matrix."""
    signs = torch.randint(2, (n,), generator=generator).float() * 2 - 1
    return Basis((Scaling(signs),)).then(mixing(n, generator))


def random_orthogonal(n: int, generator: torch.Generator) -> Basis:
    """Drawn evenly from all of them. The signs undo the preference that QR has."""
    Q, R = torch.linalg.qr(torch.randn(n, n, generator=generator, dtype=torch.float64))
    return Basis((Rotation((Q * R.diagonal().sign()).float()),))


def keeping_the_mean(rotation: Basis, n: int) -> Basis:
    """LayerNorm subtracts the mean, so a rotation commutes with it only if it leaves (1, …, 1) in place.

    A reflection after the rotation brings that one direction back.
    """
    ones = torch.ones(1, n, dtype=torch.float32)
    normal = torch.nn.functional.normalize(rotation.apply(ones) - ones)
    return rotation.then(Basis((Rotation(torch.eye(n, dtype=torch.float32) - 2 * normal.T @ normal),)))
