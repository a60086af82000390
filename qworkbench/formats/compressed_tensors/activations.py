"""Rounded activations, as compressed-tensors declares them: the two kinds that we write, and all that we read."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qworkbench.core.record import stored
from qworkbench.grids import GRIDS
from qworkbench.grids.common.activations import LARGEST, Rounding

# The roundings of ours that it can express, with their type there and their largest level.
WRITTEN = {"int8": ("int", LARGEST["int8"]), "fp8": ("float", LARGEST["fp8"])}


def can_declare(rounding: Rounding) -> bool:
    """Symmetric, with a scale for each token or one for the layer, and with nothing else about it."""
    return rounding.kind in WRITTEN and rounding == Rounding(rounding.kind, peak=rounding.peak)


def declaration(rounding: Rounding) -> dict[str, Any]:
    dynamic = rounding.peak is None
    scope = {"strategy": "token" if dynamic else "tensor", "dynamic": dynamic}
    return {"type": WRITTEN[rounding.kind][0], "num_bits": 8, "symmetric": True, **scope}


def input_tensors(rounding: Rounding | None) -> dict[str, Tensor]:
    if rounding is None or rounding.peak is None:
        return {}
    return {"input_scale": torch.tensor([rounding.peak], dtype=torch.float32) / WRITTEN[rounding.kind][1]}


def declared_rounding(settings: Mapping[str, Any], tensors: Mapping[str, Tensor], inputs: int) -> Rounding:
    """Raises ValueError or KeyError for what it cannot read."""
    floats, width = settings.get("type", "int") == "float", settings.get("num_bits", 8)
    kind, strategy = f"{'fp' if floats else 'int'}{width}", settings.get("strategy") or "tensor"
    symmetric, dynamic, run = settings.get("symmetric", True), bool(settings.get("dynamic")), settings.get("group_size")
    known = strategy in (("token", "tensor", "group", "tensor_group") if dynamic else ("tensor",))
    if not known or width not in ((4, 8) if floats else range(2, 9)) or settings.get("type") == "codebook":
        raise ValueError(f"its {kind} activations with the strategy {strategy!r} are not read")
    run = run if "group" in strategy else inputs if strategy == "token" else None
    if run is not None and (run < 1 or inputs % run):
        raise ValueError(f"groups of {run} activations do not divide its inputs")
    scale = None if dynamic else _positive(tensors["input_scale"])
    if kind in WRITTEN and symmetric and (not dynamic or strategy == "token"):
        return Rounding(kind, peak=scale and scale * WRITTEN[kind][1])
    return DeclaredRounding(
        kind,
        width=width,
        run=run,
        centred=symmetric,
        step=scale,
        offset=0.0 if dynamic or symmetric else float(tensors["input_zero_point"]),
        global_scale=_positive(tensors["input_global_scale"]) if strategy == "tensor_group" else None,
        powers_of_two=floats and run == 32 and "uint8" in str(settings.get("scale_dtype")),
    )


def _positive(scale: Tensor) -> float:
    if not 0 < float(scale) < math.inf:
        raise ValueError("the scale of its input is not a positive number")
    return float(scale)


@stored("DeclaredRounding")
@dataclass(frozen=True, kw_only=True)
class DeclaredRounding(Rounding):
    """The rest of what other tools declare, by compressed-tensors' own rules.

    run: how many neighbours share a scale; None for the whole input. step, offset: a calibrated scale and zero point.
    """

    width: int
    run: int | None
    centred: bool
    step: float | None
    offset: float
    global_scale: float | None  # NVFP4's
    powers_of_two: bool  # MXFP4's and MXFP8's scales

    def __call__(self, x: Tensor) -> Tensor:
        runs, floats = x.detach().float().reshape(-1, self.run or x.numel()), self.kind.startswith("fp")
        top = LARGEST[self.kind] if floats else 2 ** (self.width - 1) - 1
        bottom = -top if floats else -top - 1
        scale, zero = (self.step, self.offset) if self.step else self._grid(runs, bottom, top)
        steps = (runs / scale + zero).clamp_(bottom, top)
        if self.kind == "fp4":
            steps = GRIDS[self.kind].levels(4, x.device).snap_(steps, steps)
        else:
            steps = steps.to(torch.float8_e4m3fn).float() if floats else steps.round_()
        rounded = ((steps - zero) * scale).view(x.shape).to(x.dtype)
        return x + (rounded - x).detach() if x.requires_grad else rounded

    def _grid(self, runs: Tensor, bottom: float, top: float) -> tuple[Tensor, Tensor | float]:
        low, high = runs.amin(-1, keepdim=True).clamp(max=0), runs.amax(-1, keepdim=True).clamp(min=0)
        if not self.centred:
            scale = ((high - low) / (top - bottom)).clamp(min=1e-30)
            return scale, (bottom - low / scale).round().clamp(bottom, top)
        reach = torch.maximum(-low, high)
        scale = 2 * reach / (top - bottom)
        if self.powers_of_two:  # a peak from 1.75 times a power of two on counts as the next power
            scale = ((reach / 1.75).log2().floor() + 1 - math.floor(math.log2(top))).exp2()
        if self.global_scale:
            scale = (scale * self.global_scale).clamp(max=448).to(torch.float8_e4m3fn).float() / self.global_scale
        return scale.clamp(min=1e-30), 0.0
