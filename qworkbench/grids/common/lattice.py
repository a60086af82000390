"""The levels of GGUF's lattice grids: a short list of points with positive entries, and a sign for each weight.

Under a loss of Σ importance × error², the best signs are the weights' own, so only the points have to be searched.
Some grids save a bit by allowing only an even number of minus signs in 8 weights. A vector with an odd number then has
to take one wrong sign, and the one that costs least is that with the least importance × |weight| × |level|.
"""

from dataclasses import dataclass
from functools import cache, cached_property, reduce

import torch
from torch import Tensor

from qworkbench.grids.common.levels import DISTANCES_AT_ONCE, Codebook
from qworkbench.hardware.trust import trusted


@dataclass(frozen=True, eq=False)
class Lattice(Codebook):
    """`vectors` are the points. A code stands for `dim` weights, which are one point or two.

    From its lowest bit up, it holds the index of each point, and then a bit for each sign: 1 for minus.
    If the signs are `even`, the last follows from the others, and is left out.
    """

    dim: int
    even: bool

    @property
    def parts(self) -> int:
        return self.dim // self.vectors.shape[1]

    @property
    def index_bits(self) -> int:
        return (len(self.vectors) - 1).bit_length()

    @property
    def top(self) -> int:
        return 2 ** (self.parts * self.index_bits + self.dim - self.even) - 1

    @cached_property
    def signs(self) -> Tensor:
        """(patterns, dim) of ±1, for each value of a code's sign bits."""
        places = torch.arange(self.dim, device=self.vectors.device)
        minus = torch.arange(2 ** (self.dim - self.even), device=places.device)[:, None] >> places & 1
        if self.even:
            minus[:, -1] = minus.sum(1) % 2
        return 1 - 2 * minus.float()

    def values(self, codes: Tensor, zero: Tensor) -> Tensor:
        flat, shifts = codes.flatten(), range(0, self.parts * self.index_bits, self.index_bits)
        indices = torch.stack([flat >> shift for shift in shifts], 1) & len(self.vectors) - 1
        points = self.vectors.index_select(0, indices.flatten()).view(-1, self.dim)
        return points.mul_(self.signs.index_select(0, flat >> shifts.stop)).view(*codes.shape[:-1], -1)

    def codes(self, levels: Tensor, zero: Tensor, metric: Tensor | None = None) -> Tensor:
        """Of a `metric`, only the diagonal is used. The rest is worth about 1% of a real layer's loss."""
        x = levels.reshape(-1, self.dim)
        importance = x.new_ones(self.dim) if metric is None else metric.diagonal()
        return self.nearest(x, importance.expand_as(x)).view(*levels.shape[:-1], -1)

    def snap_(self, x: Tensor, zero: Tensor, importance: Tensor | None = None) -> Tensor:
        if importance is None:
            return super().snap_(x, zero)
        codes = self.nearest(x.reshape(-1, self.dim), importance.expand_as(x).reshape(-1, self.dim))
        return x.copy_(self.values(codes, zero).view_as(x))

    def nearest(self, x: Tensor, importance: Tensor) -> Tensor:
        """The code with the least Σ importance × error², for each row of x. Both are (vectors, dim)."""
        if x.is_cpu and _kernel_works(self):
            from qworkbench.grids.common.lattice_kernel import nearest_quickly

            return nearest_quickly(self, x, importance)
        at_once = DISTANCES_AT_ONCE // len(self.vectors) * (1 if x.is_cpu else 8)
        return torch.cat([*map(self.nearest_plainly, x.split(at_once), importance.split(at_once))])

    def nearest_plainly(self, x: Tensor, importance: Tensor) -> Tensor:
        points, minus = self.vectors, x < 0
        sizes, importance = (each.float().reshape(len(x), self.parts, -1) for each in (x.abs(), importance))
        pulls = importance * sizes
        # (vectors, parts, points). Σ importance × size² is left out, since it is the same for every point.
        costs = importance @ points.square().T - 2 * pulls @ points.T
        least, indices = costs.min(2)
        if self.even:
            flips = reduce(torch.minimum, (pulls[..., i, None] * points[:, i] for i in range(points.shape[1])))
            least_flipped, indices_flipped = (costs + 4 * flips).min(2)
            flipped = _first_least(least_flipped - least) & (minus.sum(1, keepdim=True) % 2 == 1)
            indices = torch.where(flipped, indices_flipped, indices)
            minus = (minus ^ (flipped[..., None] & _first_least(pulls * points[indices])).flatten(1))[:, :-1]
        fields = torch.cat([indices, minus], 1)
        places = torch.arange(fields.shape[1], device=x.device)
        return (fields << places + places.clamp(max=self.parts) * (self.index_bits - 1)).sum(1).int()


def _first_least(costs: Tensor) -> Tensor:
    return costs.argmin(-1, keepdim=True) == torch.arange(costs.shape[-1], device=costs.device)


@cache
def _kernel_works(lattice: Lattice) -> bool:
    def agrees() -> bool:
        from qworkbench.grids.common.lattice_kernel import nearest_quickly

        generator = torch.Generator().manual_seed(0)
        x, roots = torch.randn(2, 100, lattice.dim, generator=generator, dtype=torch.float32, device="cpu")
        x, importance = x * lattice.vectors.mean(), roots.square()
        ours, reference = (
            ((lattice.values(codes[:, None], x) - x).square() * importance).sum(1)
            for codes in (nearest_quickly(lattice, x, importance), lattice.nearest_plainly(x, importance))
        )
        return bool((ours <= 1.01 * reference).all())

    return trusted("The kernel that searches a lattice", agrees)
