"""AWQ (Lin et al., 2023): weights that meet large activations matter most, so round those more finely.

X Wᵀ = (X / t)(W t)ᵀ for any positive t, one for each input channel. A column that is scaled up is
rounded with the same step as its neighbours, so once t is divided out again its error is smaller. The
division costs nothing, since it is folded into whatever produces X.

Candidates are judged by the layers' own output error, tr(E H Eᵀ), which takes no forward pass.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qworkbench.grids import QParams, Scheme
from qworkbench.grids.common.scales import best_ratios
from qworkbench.methods.common.awq_files import read_finding
from qworkbench.methods.common.hessian import diagonal_blocks
from qworkbench.methods.common.method import METHODS, ScalingMethod, is_file, setting
from qworkbench.methods.common.problem import LayerProblem, ScalingProblem
from qworkbench.methods.common.ranges import Fit
from qworkbench.models.structure.blocks import Layer
from qworkbench.models.structure.folds import Fold

EXPONENTS = [step / 20 for step in range(20)]
CLIP_RATIOS = [1 - step / 20 for step in range(10)]


def clip_setting(default: str) -> Any:
    about = "Clamp the weights to the best range, only narrow the grid, or neither"
    return setting(default, "Clipping", about, choices=("clamp", "range", "none"), takes_file=True, of_ranges=True)


@METHODS.add
@dataclass(frozen=True)
class AWQ(ScalingMethod):
    name = "awq"
    summary = "Scale up the weights that meet large activations, so they are rounded more finely"
    paper = "Lin et al., 2023"
    scales_by_hessian = True

    awq_scales: str = setting(
        "activations",
        "Scale by",
        "The activations' sizes alone, or those and the weights'",
        choices=("activations", "both", "none"),
        takes_file=True,
    )
    scale_shared_values: bool = setting(
        True, "Scale shared values", "Scale v into o even where several query heads share a value head"
    )
    awq_clip: str = clip_setting("clamp")
    mirrored_clip: bool = setting(
        False, "Clip both ends alike", "Cut an asymmetric range at one distance from zero", of_ranges=True
    )

    @property
    def needs_hessian(self) -> bool:
        return self.awq_clip in ("clamp", "range")

    def folds(self, possible: Sequence[Fold]) -> list[Fold] | None:
        if self.awq_scales == "none":
            return None
        return [fold for fold in possible if self.scale_shared_values or len(fold.rows.unique()) == len(fold.rows)]

    def scales(self, problem: ScalingProblem) -> Tensor | None:
        W = problem.layers[0][0]
        if is_file(self.awq_scales):
            saved = read_finding(self.awq_scales, "scales", problem.name, W.shape[1:])
            return None if saved is None else problem.share(saved.to(W.device))
        inputs = problem.inputs()
        assert inputs.H is not None
        return search_scales(problem.layers, inputs.H, inputs.magnitudes, self.awq_scales == "both", problem.share)

    def ranges(self, problem: LayerProblem, importance: Tensor | None) -> tuple[Tensor, QParams] | None:
        W, fit, clamps = problem.W, problem.fit, self.awq_clip == "clamp"
        clippable = W.new_ones(len(W), dtype=torch.bool) if problem.clippable is None else problem.clippable
        if is_file(self.awq_clip):
            ratios = torch.cat([self._saved_clips(problem, layer) for layer in problem.layers], 1)
        elif problem.statistics is None or not self.needs_hessian:
            return None
        elif fit.is_plain and not self.mirrored_clip:
            qparams = clipped_qparams(W, problem.H, problem.plain(W), clippable)
            return clamped(W, qparams) if clamps else W, qparams
        else:
            ratios = search_clips(W, problem.H, fit, clippable, self.mirrored_clip)
        cut = clipped(W, fit, ratios)
        return cut if clamps else W, problem.plain(cut)

    def _saved_clips(self, problem: LayerProblem, layer: Layer) -> Tensor:
        shape = (2, layer.outputs, problem.fit.scheme.groups(layer.inputs))
        if (saved := read_finding(self.awq_clip, "clips", layer.name, shape)) is None:
            problem.notify(f"{self.awq_clip} has nothing for {layer.name}, so it was not clipped.")
        return problem.W.new_ones(shape) if saved is None else saved.to(problem.W)


def search_scales(
    fits: Sequence[tuple[Tensor, Fit]],
    H: Tensor,
    activations: Tensor,
    by_weights_too: bool,
    share: Callable[[Tensor], Tensor],
) -> Tensor:
    """The best t for layers that read one input. `activations` is each channel's mean magnitude.

    It tries t = activations^α, or with `by_weights_too`, t = activations^α / weights^(1 − α).
    `share` averages over channels that must have one t, as under grouped-query attention.
    """

    def loss(t: Tensor) -> float:
        errors = (fit(W * t).errors(W * t).flatten(1) / t for W, fit in fits)
        return sum(float(((E @ H) * E).sum()) for E in errors)

    activations = share(activations)
    weights = share(torch.cat([_relative_sizes(W, fit.scheme) for W, fit in fits]).mean(0))
    best = torch.ones_like(activations)  # no scaling at all is a candidate too
    least = loss(best)
    for exponent in EXPONENTS:
        t = activations.pow(exponent) / (weights.pow(1 - exponent) + 1e-4 if by_weights_too else 1)
        t = t.clamp(min=1e-4)
        t = t / (t.max() * t.min()).sqrt()
        if (candidate := loss(t)) < least:  # never true of a NaN
            best, least = t, candidate
    return best


def _relative_sizes(W: Tensor, scheme: Scheme) -> Tensor:
    groups = W.abs().reshape(len(W), scheme.groups(W.shape[1]), -1)
    return (groups / groups.amax(-1, keepdim=True).clamp(min=1e-30)).flatten(1)


def clipped_qparams(W: Tensor, H: Tensor, qparams: QParams, clippable: Tensor) -> QParams:
    """Shrink each group's range to where its share of the output is least wrong. clippable: (outputs,)."""
    loss = _group_loss(W, H, qparams.scales.shape[1])
    ratios = best_ratios(CLIP_RATIOS, lambda ratio: loss(qparams.resized(qparams.sizes * ratio)))
    return qparams.resized(torch.where(clippable[:, None], qparams.sizes * ratios, qparams.sizes))


def search_clips(W: Tensor, H: Tensor, fit: Fit, clippable: Tensor, mirrored: bool) -> Tensor:
    """The same search for any way of fitting a grid. It returns ratios for `clipped`."""
    loss = _group_loss(W, H, fit.scheme.groups(W.shape[1]))

    def total(ratio: float) -> Tensor:
        return fit.shared(loss(fit(clipped(W, fit, bound_ratios(W, fit, ratio, mirrored)))), "sum")

    allowed = fit.shared(clippable[:, None].float(), "amin") > 0
    return bound_ratios(W, fit, torch.where(allowed, best_ratios(CLIP_RATIOS, total), 1.0), mirrored)


def bound_ratios(W: Tensor, fit: Fit, ratio: Tensor | float, mirrored: bool) -> Tensor:
    """(2, outputs, groups), for the low and the high end. `mirrored` cuts both at one distance from zero."""
    sizes = torch.stack(fit.range(W)).abs().clamp(min=1e-30)
    return (ratio * (sizes.amax(0) if mirrored else sizes) / sizes).clamp(max=1)


def clipped(W: Tensor, fit: Fit, ratios: Tensor) -> Tensor:
    low, high = (torch.stack(fit.range(W)) * ratios)[..., None]
    return W.reshape(*ratios.shape[1:], -1).clamp(low, high).flatten(1)


def _group_loss(W: Tensor, H: Tensor, groups: int) -> Callable[[QParams], Tensor]:
    blocks = diagonal_blocks(H, W.shape[1] // groups)

    def loss(qparams: QParams) -> Tensor:
        E = qparams.errors(W).transpose(0, 1)
        return ((E @ blocks) * E).sum(-1).T

    return loss


def clamped(W: Tensor, qparams: QParams) -> Tensor:
    """The weights, cut off half a step beyond the bounds of their grid."""
    lowest, highest = qparams.levels.bounds(qparams.zero_codes[..., None])
    steps = qparams.grouped(W) / qparams.sizes[..., None]
    slack = qparams.levels.spacing(steps) / 2
    return (steps.clamp(lowest - slack, highest + slack) * qparams.sizes[..., None]).flatten(1)
