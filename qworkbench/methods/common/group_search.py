"""Find a group's scale on one of GGUF's grids, and its offset.

The loss jumps about as the scale changes, since codes change too. So we round to nearest on many scales, and refit
each to its codes. The best few are rounded again, this time as the solver does, and refitted again. A scale is judged
only as it will be stored.
"""

from dataclasses import replace
from functools import cache
from typing import cast

import torch
from torch import Tensor

from qworkbench.grids import QParams, Scheme
from qworkbench.grids.common.gguf import GgufGrid
from qworkbench.grids.common.groups import Groups
from qworkbench.hardware.devices import at_once
from qworkbench.hardware.trust import trusted
from qworkbench.methods.common.column_loop import Batch, round_columns
from qworkbench.methods.common.hessian import diagonal_blocks, over_diagonal

WEIGHTS_AT_ONCE = 2**16  # on a CPU, so that they stay in the cache


def widest(W: Tensor, scheme: Scheme) -> QParams:
    """Min-max at the wide end of the span. It fixes each super-block's steps, so that they reach what is tried."""
    return scheme.kind.min_max(W * scheme.kind.search_span(scheme.bits)[0], scheme, W.dtype)


def search_groups(W: Tensor, importance: Tensor, scheme: Scheme) -> QParams:
    """For each group, the least Σ importance × error² that is found. importance: (inputs,) or as W."""
    grid, start, found = cast(GgufGrid, scheme.kind), widest(W, scheme), []
    count = at_once(WEIGHTS_AT_ONCE, W.device, growth=grid.tries) // grid.group_size
    by_group = (each.reshape(-1, grid.group_size) for each in (W, importance.expand_as(W)))
    parts = (each.split(count) for each in (*by_group, *(steps.flatten() for steps in start.super_steps)))
    for x, costs, *steps in zip(*parts, strict=True):
        costs = costs.T.contiguous()
        roots = (costs / costs.amax(0).clamp(min=1e-30)).clamp_(min=1e-6).sqrt_()
        found.append(best_fit(Groups(grid, x.T.contiguous(), steps[0], steps[1], roots))[1])
    return grid.holding(start, *torch.cat(found, 1).view(2, *start.scales.shape))


def best_fit(groups: Groups) -> tuple[Tensor, Tensor]:
    """Each group's levels, as its x; and its scale and offset, stacked."""
    sizes, offsets = groups.grid.candidates(groups.x)
    if len(sizes) > groups.grid.finalists:
        plain = groups if groups.R is None else replace(groups, R=None)
        sizes, offsets, loss = plain.refit(sizes, offsets, tried(plain, sizes, offsets, keep_levels=False)[1])
        best = loss.topk(groups.grid.finalists, 0, largest=False, sorted=False).indices
        sizes, offsets = sizes.gather(0, best), offsets.gather(0, best)
    else:
        sizes = groups.storable(sizes)
    levels, sums = tried(groups, sizes, offsets)
    fits = groups.improved(sizes, offsets, sums)
    best = fits[2].min(0).indices
    return levels.gather(1, best.expand(len(levels), 1, -1))[:, 0], fits[:2].gather(1, best.expand(2, 1, -1))[:, 0]


def tried(groups: Groups, sizes: Tensor, offsets: Tensor, keep_levels: bool = True) -> tuple[Tensor, Tensor]:
    """Round on each scale: the levels, (group_size, tries, groups), and the sums. With an R, it is by GPTQ."""
    if groups.x.is_cpu and groups.grid.dim == 1 and _kernel_works(groups.grid):
        from qworkbench.methods.common.group_kernel import tried_quickly

        return tried_quickly(groups, sizes, offsets, keep_levels)
    return tried_plainly(groups, sizes, offsets)


def tried_plainly(groups: Groups, sizes: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    grid, R, aims = groups.grid, groups.R, (groups.x[:, None] + offsets).contiguous()
    kind, zero = grid.levels(grid.bits, aims.device), aims.new_full((), grid.zero)
    if R is None:
        levels = aims / sizes
        kind.snap_(levels.movedim(0, -1), zero, groups.roots.square().T)
        return levels, groups.sums(aims.addcmul_(levels, sizes, value=-1))
    # The column loop sees each try as so many more outputs.
    columns, levels, errors = aims.flatten(1), aims.clone(), torch.empty_like(aims)
    own = sizes.flatten().expand_as(columns), zero.expand_as(columns), over_diagonal(R.T, grid.dim)
    metrics = (blocks := diagonal_blocks(R, grid.dim)) @ blocks.mT if grid.dim > 1 else None
    round_columns(Batch(levels.flatten(1), errors.flatten(1), columns, *own, kind, metrics))
    return levels, groups.sums(errors)


@cache
def _kernel_works(grid: GgufGrid) -> bool:
    def agrees() -> bool:
        from qworkbench.methods.common.group_kernel import tried_quickly

        size, generator = grid.group_size, torch.Generator().manual_seed(0)
        x, R = torch.randn(2, size, size, generator=generator, dtype=torch.float32, device="cpu")
        R = R.triu(1) / 8 + R[0].exp().diag()
        groups, (sizes, offsets) = Groups(grid, x, x[0], x[0], R.diagonal()[:, None], R), grid.candidates(x)
        ours, reference = tried_quickly(groups, sizes, offsets, True), tried_plainly(groups, sizes, offsets)
        # Sums in another order may tip a near tie, and the rest of that try then differs too.
        alike = (ours[0] == reference[0]).all(0) & torch.isclose(ours[1], reference[1], 1e-2, 1e-3).all(0)
        return bool(alike.float().mean() > 0.9)

    return trusted("The kernel that tries a group's scales", agrees)
