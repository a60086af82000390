"""NF4 (Dettmers et al., QLoRA): evenly spaced quantiles of a normal distribution, 7 below zero and 8 above."""

import torch

from qworkbench.grids import GRIDS, Grid


def _quantiles() -> torch.Tensor:
    outermost = 1 - (1 / 30 + 1 / 32) / 2
    below, above = (torch.special.ndtri(torch.linspace(0.5, outermost, n, dtype=torch.float64)) for n in (8, 9))
    return (torch.cat([-below[1:].flip(0), above]) / above[-1]).float()


@GRIDS.add
class NF4(Grid):
    name = "nf4"
    summary = "16 levels, spaced as the quantiles of a normal distribution"
    bits = 4
    table = _quantiles()
