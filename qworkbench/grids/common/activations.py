"""Round activations, keys and values, and hand them back as floats: the error is real, the speed-up is not."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from qworkbench.core.record import stored
from qworkbench.grids.common.registry import GRIDS
from qworkbench.grids.common.scales import MSE_POWER, MSE_RATIOS, best_ratios
from qworkbench.hardware.precision import cast

LARGEST = {"fp8": 448.0, "fp8_e5m2": 57344.0, "fp4": 6.0} | {f"int{b}": 2.0 ** (b - 1) - 1 for b in range(2, 17)}
_FLOAT8 = {"fp8": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


@stored("Rounding")
@dataclass(frozen=True)
class Rounding:
    """By default symmetric, with one scale for each vector along the last axis.

    clip: shrinks the range, which pays where there are only 15 levels.
    peak, trough: a static range from calibration. A symmetric one has no trough.
    per: what shares a scale: a "token", a "head" or a whole sequence's "tensor"; or this many channels.
    codes: the least and the greatest code, in place of the kind's own.
    searches: whether each range is shrunk to where its error is least.
    centres: for each channel, a value that is taken off before rounding, and put back after.
    """

    kind: str
    clip: float = 1.0
    peak: float | None = None
    symmetric: bool = True
    trough: float | None = None
    per: int | str = "token"
    codes: tuple[int, int] | None = None
    float_zeros: bool = False
    searches: bool = False
    centres: Tensor | None = field(default=None, compare=False)

    def __eq__(self, other: object) -> bool:
        """A format asks whether a rounding is a plain one, so centres count, though tensors cannot be compared."""
        if not isinstance(other, Rounding) or self.centres is not other.centres:
            return False
        return type(self) is type(other) and vars(self) == vars(other)

    def __call__(self, x: Tensor) -> Tensor:
        exact = x.detach().float()
        centres = None if self.centres is None else self.centres.to(exact)
        groups = self._grouped(exact if centres is None else exact - centres)
        low, high = self._range(groups)
        ratios: Tensor | float = self.clip
        if self.searches:

            def loss(ratio: float) -> Tensor:
                errors = self.within(groups, low * ratio, high * ratio) - groups
                return errors.abs_().pow_(MSE_POWER).sum(-1, keepdim=True)

            ratios = best_ratios(MSE_RATIOS, loss)
        rounded = self.within(groups, low * ratios, high * ratios).reshape(x.shape)
        rounded = (rounded if centres is None else rounded + centres).to(x.dtype)
        return x + (rounded - x).detach() if x.requires_grad else rounded  # gradients pass straight through

    def within(self, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
        """x, on the grid that runs from `low` to `high`."""
        largest = LARGEST[self.kind]
        if not self.symmetric:
            top = self.codes[1] - self.codes[0] if self.codes else 2 * largest + 1
            scale = ((high - low) / top).clamp(min=1e-30)
            zero = -low / scale if self.float_zeros else (-low / scale).round()
            return (x / scale).add_(zero).round_().clamp_(0, top).sub_(zero).mul_(scale)
        least, most = self.codes or (-largest, largest)
        scale = (high / most).clamp(min=1e-30)
        steps = (x / scale).clamp_(least, most)
        if self.kind == "fp4":
            return GRIDS[self.kind].levels(4, x.device).snap_(steps, steps).mul_(scale)
        return (cast(steps, _FLOAT8[self.kind]).float() if self.kind in _FLOAT8 else steps.round_()).mul_(scale)

    def _grouped(self, x: Tensor) -> Tensor:
        """With the values that share a scale along the last axis. Keys are (batch, heads, tokens, channels)."""
        if isinstance(self.per, int):
            return x.unflatten(-1, (-1, min(self.per, x.shape[-1])))
        return x if self.per == "token" else x.flatten(-2 if self.per == "head" or x.dim() < 4 else -3)

    def _range(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        if self.peak is not None:
            return groups.new_full((), self.trough or 0), groups.new_full((), self.peak)
        if self.symmetric:
            peak = groups.abs().amax(-1, keepdim=True)
            return -peak, peak
        return groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
