"""Choose one fixed range for a tensor, from what it held in each calibration sample."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from qworkbench.grids.common.activations import Rounding

BINS = 2048
MOMENTUM = 0.01
SHRINKINGS = 100


class RangeMeter:
    """way: "max" spans every sample; "mean" and "moving" average their bounds; "mse" has the least squared error."""

    def __init__(self, way: str) -> None:
        self._way = way
        self._bounds: list[Tensor] = []
        self._histograms: list[tuple[Tensor, Tensor]] = []

    def add(self, samples: Tensor) -> None:
        """samples: (samples, ...)."""
        values = samples.flatten(1).float()
        bounds = torch.stack([values.amin(1), values.amax(1)], 1).cpu()
        self._bounds.append(bounds)
        if self._way == "mse" and bounds.isfinite().all():
            low, high = float(bounds.min()), float(bounds.max())
            middles = low + (torch.arange(BINS, dtype=torch.float32) + 0.5) * ((high - low) / BINS)
            self._histograms.append((middles, torch.histc(values.cpu(), BINS, low, high)))

    def pool(self, joined: Callable[[Tensor], Tensor]) -> None:
        """Take in other meters' samples. `joined` gives a tensor's rows together with theirs."""
        self._bounds = [joined(self.bounds)]
        if self._way == "mse" and self.bounds.isfinite().all():
            middles, counts = (joined(torch.cat(parts)) for parts in zip(*self._histograms, strict=True))
            self._histograms = [(middles, counts)]

    @property
    def bounds(self) -> Tensor:
        """(samples, 2): each sample's least and greatest value."""
        return torch.cat(self._bounds)

    def fixed(self, rounding: Rounding) -> Rounding:
        bounds = self.bounds
        if self._way in ("mean", "moving"):
            weights = torch.ones(len(bounds), dtype=torch.float32)
            if self._way == "moving":  # the first sample starts the average, and each later one moves it a little
                weights = (1 - MOMENTUM) ** torch.arange(len(bounds) - 1, -1, -1, dtype=torch.float32)
                weights[1:] *= MOMENTUM
            low, high = weights @ bounds / weights.sum()
        else:
            low, high = bounds.min(), bounds.max()
        low, high = low.clamp(max=0), high.clamp(min=0)
        high = torch.maximum(-low, high) if rounding.symmetric else high
        if self._way == "mse":
            middles, counts = (torch.cat(parts) for parts in zip(*self._histograms, strict=True))
            ratios = torch.logspace(0, -2, SHRINKINGS, dtype=torch.float32)
            losses = [(rounding.within(middles, low * r, high * r) - middles).square() @ counts for r in ratios]
            best = ratios[torch.stack(losses).argmin()]
            low, high = low * best, high * best
        return replace(rounding, peak=float(high), trough=None if rounding.symmetric else float(low), per="token")
