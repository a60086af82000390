"""Rounding that gradients can flow through, for the two methods that tune a whole block.

round() has no slope, so its gradient is taken to be 1 (the "straight-through" estimate).

OmniQuant (Shao et al., 2023) learns how far to clip each end of each group's range.
AutoRound (Cheng et al., 2023) learns that too, and an offset for each weight, which decides whether it
is rounded up or down.
"""

from dataclasses import replace

import torch
from torch import Tensor

from qworkbench.grids.qparams import QParams, QuantizedWeight
from qworkbench.methods.common.ranges import Fit


def _as_if(value: Tensor, smooth: Tensor) -> Tensor:
    """`value`, with the gradient of `smooth`."""
    return value.detach() + (smooth - smooth.detach())


def soft_round(
    W: Tensor, base: QParams, ratios: Tensor, offsets: Tensor | None = None
) -> tuple[Tensor, QParams, Tensor]:
    """Round W on `base` with its two ends scaled by `ratios` (2, outputs, groups). A symmetric grid uses the first.

    Returns the rounded weights, which carry gradients, and the grid and the steps that they stand for.
    """
    levels, zero = base.levels, base.zero_codes
    sizes = base.sizes * ratios[0]
    if base.zeros is not None:
        below, above = base.sizes * zero * ratios[1], base.sizes * (levels.top - zero) * ratios[0]
        sizes = (below + above) / levels.top
        exact = below / sizes
        stored = (exact if base.scheme.float_zeros else exact.round()).detach().to(base.zeros.dtype)
        zero, base = _as_if(stored.float(), exact), replace(base, zeros=stored)
    grid = base.resized(sizes.detach())
    sizes, zero = _as_if(grid.sizes, sizes)[..., None], zero[..., None]

    aim = grid.grouped(W) / sizes
    if offsets is not None:
        aim = aim + offsets * levels.spacing(aim.detach())
    lowest, highest = levels.bounds(zero)
    steps = levels.snap_(aim.detach().clone(), zero.detach())
    return (_as_if(steps, aim.clamp(lowest, highest)) * sizes).flatten(1), grid, steps


class LearnedClipping:
    """OmniQuant: each end of the min-max range is scaled by the sigmoid of a learned number."""

    def __init__(self, W: Tensor, start: QuantizedWeight, fit: Fit | None = None, learns: bool = True) -> None:
        """If it `learns` nothing, the clipping stays as it starts."""
        self._fit, self._unit = fit or Fit(start.grid.scheme, start.grid.scales.dtype), start.grid.unit
        # Start from any clipping that has been found already, or else from almost none: sigmoid(4) = 0.98.
        widest = self._widest(W)
        self._start = (start.grid.sizes / widest.sizes).abs().repeat(2, 1, 1)
        if widest.zeros is not None:  # the two ends may have been clipped differently
            found, whole = (torch.stack(grid.levels.bounds(grid.zero_codes)[::-1]) for grid in (start.grid, widest))
            self._start *= torch.where(whole == 0, 1, found / whole)
        self.parameters = [self._start.clamp(0.05, 0.982).logit().requires_grad_()] if learns else []

    def __call__(self, W: Tensor) -> tuple[Tensor, QParams, Tensor]:
        # The range follows W, which learned scales change. Its gradient has to follow too.
        base, (low, high) = self._widest(W.detach()), self._fit.range(W)
        reach = (torch.maximum(-low, high) if base.scheme.symmetric else high - low).clamp(min=1e-30)
        ratios = self.parameters[0].sigmoid() if self.parameters else self._start
        ratios = torch.stack([self._fit.shared(end, "mean") for end in ratios])
        return soft_round(W, base, ratios * (reach / reach.detach()))

    def _widest(self, W: Tensor) -> QParams:
        return self._fit(W).with_unit(self._unit)


class LearnedRounding:
    """AutoRound. It starts from another solver's codes, with each weight as near its own value as they allow."""

    WIDEST = 1.1

    def __init__(self, W: Tensor, start: QuantizedWeight) -> None:
        self._grid, steps = start.grid, start.steps()
        aim = start.grid.grouped(W) / start.grid.sizes[..., None]
        spacing = start.grid.levels.spacing(steps + (aim - steps).sign() * 1e-3)
        # A weight that the solver sent to a further level starts well inside that level's reach. On its
        # edge, the very first step would undo half of the solver's choices.
        slack = spacing * torch.full_like(aim, 0.25).masked_fill_((aim - steps).abs() <= spacing / 2, 0.499)
        self._weights = (aim.clamp(steps - slack, steps + slack) * start.grid.sizes[..., None]).flatten(1)
        self._ratios = W.new_ones(2, *steps.shape[:2], requires_grad=True)
        self._offsets = torch.zeros_like(steps, requires_grad=True)
        self.parameters = [self._ratios, self._offsets]

    def __call__(self, W: Tensor) -> tuple[Tensor, QParams, Tensor]:
        self._ratios.data.clamp_(0.1, self.WIDEST)
        return soft_round(self._weights, self._grid, self._ratios, self._offsets)


class SignDescent(torch.optim.Optimizer):
    """AutoRound's optimiser: every step has the same length, so it is known how far a parameter can go."""

    def __init__(self, parameters: list[Tensor], lr: float) -> None:
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.sub_(parameter.grad.sign(), alpha=group["lr"])
