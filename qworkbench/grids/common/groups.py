"""Least squares on one group's scale and offset, with its codes fixed, among the values that GGUF's blocks can store.

Let x be the group's weights, ŵ their rounding, and e = x − ŵ. The loss is |Rᵀe|², and ⟨a, b⟩ stands for Rᵀa · Rᵀb.
Another scale and offset turn ŵ into (1 + g) ŵ + b, whose loss is a quadratic in g and b. All that it needs of the
rounding is three *sums*: ⟨e, e⟩, ⟨e, x⟩ and ⟨e, 1⟩.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from qworkbench.grids.common.gguf import GgufGrid


@dataclass(frozen=True)
class Groups:
    """Many groups side by side, each with several tries at its scale. Scales and offsets are (tries, groups).

    x: (group_size, groups). steps, zero_steps: (groups,), what each one's scale and its offset count.
    roots: the diagonal of R, as x or with one column. `R` is the whole of it, unless that is all there is.
    """

    grid: GgufGrid
    x: Tensor
    steps: Tensor
    zero_steps: Tensor
    roots: Tensor
    R: Tensor | None = None

    def whitened(self, errors: Tensor) -> Tensor:
        """Rᵀe, for errors of (group_size, tries, groups)."""
        return errors * self.roots[:, None] if self.R is None else (self.R.T @ errors.flatten(1)).view_as(errors)

    @cached_property
    def basis(self) -> Tensor:
        """Rᵀx and Rᵀ1: (group_size, 2, groups)."""
        return self.whitened(torch.stack([self.x, torch.ones_like(self.x)], 1))

    def sums(self, errors: Tensor) -> Tensor:
        """(3, tries, groups)"""
        errors = self.whitened(errors)
        return torch.stack([(errors * other).sum(0) for other in (errors, *self.basis.split(1, 1))])

    def storable(self, sizes: Tensor) -> Tensor:
        return self.grid.scales_for(sizes, self.steps) * self.steps

    def refit(self, sizes: Tensor, offsets: Tensor, sums: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The best scales that can be stored, the offsets that best go with those, and the loss that they leave."""
        (ee, ex, e1), (x, one) = sums, self.basis.unbind(1)
        ew = ex - ee
        ww = x.square().sum(0) - ex - ew
        pull, spread = ew, ww
        if self.grid.offsets:  # the offset takes care of the means
            ones, w1 = one.square().sum(0), (x * one).sum(0) - e1
            pull, spread = ew - e1 * w1 / ones, ww - w1 * w1 / ones
        # Where the levels are all alike, any scale will do, and the quotient is noise.
        fitted = self.storable(sizes.addcmul((pull / spread).nan_to_num_(0).clamp_(-0.9, 1), sizes))
        g = (fitted - sizes).div_(sizes)
        loss = ee + g * (g * ww - 2 * ew)
        if not self.grid.offsets:
            return fitted, offsets, loss
        left, grown = e1 - g * w1, offsets.addcmul(g, offsets)
        offsets = self.grid.zeros_for(grown - left / ones, self.zero_steps) * self.zero_steps
        b = grown - offsets
        return fitted, offsets, loss + b * (b * ones - 2 * left)

    def improved(self, sizes: Tensor, offsets: Tensor, sums: Tensor) -> Tensor:
        """The same, stacked, for scales that can be stored already. They stay unless the refit lowers their loss."""
        before, after = torch.stack([sizes, offsets, sums[0]]), torch.stack(self.refit(sizes, offsets, sums))
        return torch.where(after[2] < before[2], after, before)
