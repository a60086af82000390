"""Round activations, keys and values, and hand them back as floats: the error is real, the speed-up is not."""

from dataclasses import dataclass

import torch
from torch import Tensor

LARGEST = {"int8": 127.0, "int4": 7.0, "fp8": 448.0}


@dataclass(frozen=True)
class Rounding:
    """Symmetric, with one scale for each vector along the last axis, or a static one from a calibrated `peak`.

    `clip` shrinks the range, which pays where there are only 15 levels.
    """

    kind: str
    clip: float = 1.0
    peak: float | None = None

    def __call__(self, x: Tensor) -> Tensor:
        exact, largest = x.detach().float(), LARGEST[self.kind]
        peak = exact.abs().amax(-1, keepdim=True) if self.peak is None else exact.new_full((), self.peak)
        scale = (peak * self.clip / largest).clamp(min=1e-30)
        steps = (exact / scale).clamp_(-largest, largest)
        steps = steps.to(torch.float8_e4m3fn).float() if self.kind == "fp8" else steps.round_()
        rounded = steps.mul_(scale).to(x.dtype)
        return x + (rounded - x).detach() if x.requires_grad else rounded  # gradients pass straight through
