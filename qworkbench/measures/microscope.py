"""Quantize one layer by itself, by several methods, and judge each by the layer's output on held-out text."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from qworkbench.core.errors import SettingError
from qworkbench.grids.common.qparams import min_max_qparams
from qworkbench.grids.common.scheme import Scheme
from qworkbench.measures.layer_errors import relative_error
from qworkbench.measures.layer_inputs import LayerInputs, some_rows
from qworkbench.methods.common.hessian import factor
from qworkbench.methods.common.problem import InputSums, LayerSolver, ScalingProblem, Statistics
from qworkbench.methods.gptq import gptq
from qworkbench.models.structure.blocks import Layer, Structure
from qworkbench.planning.resolve import resolved, scheme_of, solver_of
from qworkbench.recipe import Recipe
from qworkbench.recipe.settings import one_layer_stack
from qworkbench.results.microscope import GptqStep, MethodTrial, Microscope

MAP_SIZE = (32, 48)
SCALING_ROWS = 96  # channel scales are chosen on this many outputs, which is enough to rank AWQ's twenty candidates
SALIENT_SHARE, RANDOM_DRAWS = 0.01, 5
STEP_ROWS, STEP_COLUMNS = 24, 64


def layer_recipe(
    structure: Structure, layer: Layer, method: str, bits: int, group_size: int | str, symmetric: bool
) -> Recipe:
    """The settings, checked against this layer and spelt out."""
    recipe = Recipe(method=one_layer_stack("tried here", method), bits=bits, group_size=group_size)
    if recipe.symmetric:  # hqq never is
        recipe = replace(recipe, symmetric=symmetric)
    return fitted(recipe, structure, layer)


def fitted(recipe: Recipe, structure: Structure, layer: Layer) -> Recipe:
    """A group size of "auto" is the one that the whole model would get."""
    recipe = resolved(recipe, list(structure.layers.values()), 1)
    if isinstance(recipe.group_size, int) and layer.inputs % recipe.group_size:
        fitting = [str(size) for size in (16, 32, 64, 128, 256) if layer.inputs % size == 0]
        raise SettingError(
            f"Groups of {recipe.group_size} do not divide the {layer.inputs} inputs of {layer.name}.",
            f"These fit: {', '.join([*fitting, repr('channel')])}.",
        )
    return recipe


@torch.no_grad()
def examine(layer: Layer, W: Tensor, inputs: LayerInputs, recipes: Sequence[Recipe], dtype: torch.dtype) -> Microscope:
    X, trials, notices = inputs.held_out, {}, []
    expected = X @ W.T
    sizes = expected.square().mean(1, keepdim=True).sqrt().clamp(min=1e-30)
    for recipe in recipes:
        solver = solver_of(recipe, dtype)
        errors = _rounded(layer, W, inputs, solver, scheme_of(recipe, layer)) - W
        wrong = X @ errors.T
        trials[recipe.method] = MethodTrial(
            output_error=relative_error(expected + wrong, expected),
            weight_error=float(errors.norm() / W.norm().clamp(min=1e-30)),
            weight_map=_pooled(errors / W.square().mean().sqrt().clamp(min=1e-30)),
            output_map=_pooled((wrong / sizes).T),
        )
        notices += solver.notices
    scheme = scheme_of(next((recipe for recipe in recipes if not recipe.stack.having("fits_zeros")), recipes[0]), layer)
    activation = (inputs.H.diagonal() / inputs.tokens).sqrt()
    salient = inputs.magnitudes.topk(max(1, round(SALIENT_SHARE * layer.inputs))).indices
    plain = min_max_qparams(W, replace(scheme, float_zeros=False), dtype)
    return Microscope(
        layer=layer.name,
        shape=(layer.outputs, layer.inputs),
        rows=len(W),
        scheme=scheme,
        weights=_pooled(W),
        activation=activation.cpu().numpy(),
        spectrum=inputs.spectrum.numpy(),
        trials=trials,
        salient=tuple(salient.tolist()),
        protection=_protection(W, X, expected, plain.errors(W).flatten(1), salient),
        calibration_tokens=inputs.tokens,
        held_out_tokens=len(X),
        notices=tuple(notices),
    )


def _rounded(layer: Layer, W: Tensor, inputs: LayerInputs, solver: LayerSolver, scheme: Scheme) -> Tensor:
    """The weight as a job would round it. Any channel scales are divided out again."""
    H, t, part = inputs.H, W.new_ones(W.shape[1]), replace(layer, outputs=len(W))
    if scaling := solver.stack.scaling:
        sample = [(some_rows(W, SCALING_ROWS), solver.fit_of(layer, scheme))]
        found = scaling.scales(
            ScalingProblem(layer.name, sample, lambda: InputSums(inputs.magnitudes, inputs.peaks, inputs.H))
        )
        t = t if found is None else found
        H = H / t / t[:, None]
    statistics = Statistics(H) if solver.stack.needs_hessian else None
    return solver.solve({part: W * t}, {part.name: scheme}, statistics)[part].dequantize() / t


def _protection(W: Tensor, X: Tensor, expected: Tensor, errors: Tensor, salient: Tensor) -> dict[str, float]:
    """Take the `errors` of plain rounding, but keep a few input channels exact. AWQ starts from this experiment."""
    wrong, count = X @ errors.T, len(salient)

    def keeping(channels: Tensor) -> float:
        return relative_error(expected + wrong - X[:, channels] @ errors[:, channels].T, expected)

    generator = torch.Generator().manual_seed(0)
    draws = [torch.randperm(W.shape[1], generator=generator)[:count].to(W.device) for _ in range(RANDOM_DRAWS)]
    return {
        "none": relative_error(expected + wrong, expected),
        "random": sum(map(keeping, draws)) / len(draws),
        "largest weights": keeping(W.norm(dim=0).topk(count).indices),
        "salient": keeping(salient),
    }


def _pooled(matrix: Tensor) -> np.ndarray:
    """The root mean square in each cell of a small map."""
    size = [min(pair) for pair in zip(matrix.shape, MAP_SIZE, strict=True)]
    return F.adaptive_avg_pool2d(matrix.square().cpu()[None], (size[0], size[1]))[0].sqrt().numpy()


@torch.no_grad()
def gptq_step(layer: Layer, W: Tensor, inputs: LayerInputs, recipe: Recipe, dtype: torch.dtype, done: int) -> GptqStep:
    """A few outputs as they stand once `done` columns are rounded.

    Our solver only ever aims one column, so the state of the others is worked out from its result. With E the final
    errors in its order, column k's own slip is (E R)_k, and the paper's update moves the rest by that times R⁻¹_k.
    """
    scheme = scheme_of(recipe, layer)
    W, factored = some_rows(W, STEP_ROWS), factor(inputs.H, recipe.damping, dim=scheme.kind.dim)
    order, R, qparams = factored.order, factored.R, min_max_qparams(W, scheme, dtype)
    slips = (W - gptq(W, factored, qparams).dequantize())[:, order] @ R
    so_far = slips * (torch.arange(layer.inputs, device=W.device) < done)
    moves = -torch.linalg.solve_triangular(R, so_far, upper=True, left=False)

    # What rounding the first j columns to nearest costs, if nothing makes up for it.
    plain, H = qparams.errors(W).flatten(1)[:, order], inputs.H[order][:, order]
    uncorrected = (plain * (2 * plain @ H.triu(1) + plain * H.diagonal())).sum(0).cumsum(0).clamp(min=0)
    signal = ((W @ inputs.H) * W).sum().clamp(min=1e-30)
    start = max(0, min(done - STEP_COLUMNS // 4, layer.inputs - STEP_COLUMNS))
    window = slice(start, start + STEP_COLUMNS)
    steps = qparams.sizes.repeat_interleave(layer.inputs // qparams.sizes.shape[1], 1)[:, order]
    return GptqStep(
        layer=layer.name,
        scheme=scheme,
        done=int(done),
        start=start,
        channels=order[window].cpu().numpy(),
        before=(W[:, order] / steps)[:, window].cpu().numpy(),
        now=((W[:, order] + moves) / steps)[:, window].cpu().numpy(),
        gptq_error=(slips.square().sum(0).cumsum(0) / signal).sqrt().cpu().numpy(),
        rtn_error=(uncorrected / signal).sqrt().cpu().numpy(),
    )
