"""Rounding that gradients can flow through, for the two methods that tune a whole block.

round() has no slope, so its gradient is taken to be 1 (the "straight-through" estimate).
"""

from torch import Tensor

from qworkbench.grids import QParams


def _as_if(value: Tensor, smooth: Tensor) -> Tensor:
    """`value`, with the gradient of `smooth`."""
    return value.detach() + (smooth - smooth.detach())


def soft_round(
    W: Tensor, base: QParams, ratios: Tensor, offsets: Tensor | None = None
) -> tuple[Tensor, QParams, Tensor]:
    """Round W on `base` with its two bounds scaled by `ratios` (2, outputs, groups). A symmetric grid uses the first.

    Returns the rounded weights, which carry gradients, and the grid and the steps that they stand for.
    """
    levels, zero = base.levels, base.zero_codes
    sizes, stored = base.sizes * ratios[0], None
    if base.zeros is not None:
        below, above = base.sizes * zero * ratios[1], base.sizes * (levels.top - zero) * ratios[0]
        sizes = (below + above) / levels.top
        exact = below / sizes
        stored = exact.detach()
        if not base.scheme.kind.offsets:  # which are rounded as they are stored
            stored = (stored if base.scheme.float_zeros else stored.round()).to(base.zeros.dtype)
    qparams = base.resized(sizes.detach(), stored)
    zero = zero if stored is None else _as_if(qparams.zero_codes, exact)
    sizes, zero = _as_if(qparams.sizes, sizes)[..., None], zero[..., None]

    aim = qparams.grouped(W) / sizes
    if offsets is not None:
        aim = aim + offsets * levels.spacing(aim.detach())
    lowest, highest = levels.bounds(zero)
    steps = levels.snap_(aim.detach().clone(), zero.detach())
    return (_as_if(steps, aim.clamp(lowest, highest)) * sizes).flatten(1), qparams, steps
