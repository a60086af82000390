"""What one layer of the original is given, summed up so that it can be quantized again and again by itself."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from transformers import PreTrainedModel

from qworkbench.core.display import ORIGINAL
from qworkbench.core.errors import SettingError, TextError
from qworkbench.core.progress import OnProgress, Progress
from qworkbench.data.calibration import at_most
from qworkbench.measures.common.routing import routed
from qworkbench.methods.common.hessian import HessianSum
from qworkbench.models.finite import non_finite_error
from qworkbench.models.hooks import input_of, rows, watching
from qworkbench.models.images import ids_of
from qworkbench.models.linear import weight_of
from qworkbench.models.structure.blocks import Layer, Structure
from qworkbench.models.structure.catcher import BlockInputCatcher, block_paths
from qworkbench.models.structure.experts import is_expert
from qworkbench.planning.resolve import resolved
from qworkbench.recipe import Recipe
from qworkbench.recipe.settings import one_layer_stack

if TYPE_CHECKING:
    from qworkbench.study import Study


MICROSCOPE_TOKENS_PER_INPUT = 4
KEPT_LAYER_INPUTS = 3
# Outputs are solved independently, so a large layer is judged by as many of them as make this many weights.
MOST_WEIGHTS = 2**20


@dataclass(frozen=True, eq=False)
class LayerInputs:
    """H and each channel's mean and largest magnitude, from `tokens` calibration tokens; and held-out inputs."""

    H: Tensor
    magnitudes: Tensor
    peaks: Tensor
    tokens: int
    held_out: Tensor

    @cached_property
    def spectrum(self) -> Tensor:
        """H's eigenvalues, largest first."""
        return torch.linalg.eigvalsh(self.H.cpu()).flip(0).clamp(min=0) / self.tokens


def inputs_of(model: PreTrainedModel, layer: Layer, windows: Sequence[Sequence[int]]) -> Iterator[Tensor]:
    """(tokens, inputs) for each window. The model is run only as far as the layer. An expert may get none."""
    catcher = BlockInputCatcher(model)
    for window in windows:
        ids = ids_of(window)
        X = (_sent_to if is_expert(layer.name) else _given_to)(catcher, layer, ids).to(model.device)
        if not X.isfinite().all():
            raise non_finite_error(ORIGINAL, model, ids)
        yield X


def _given_to(catcher: BlockInputCatcher, layer: Layer, ids: Tensor) -> Tensor:
    return rows(input_of(catcher.model.get_submodule(layer.name), partial(catcher.final_stream, ids)))


def _sent_to(catcher: BlockInputCatcher, layer: Layer, ids: Tensor) -> Tensor:
    seen = [torch.zeros(0, layer.inputs, dtype=torch.float32, device=catcher.model.device)]
    blocks = 1 + block_paths(catcher.model).index(layer.name.removesuffix(f".{layer.projection}"))
    with watching({"": catcher.model.get_submodule(layer.name)}, lambda _, given, __: seen.append(routed(given))):
        catcher.stream_after(ids, blocks)
    return torch.cat([X.to(seen[0].device) for X in seen])


def check_used(layer: Layer, tokens: int, text: str) -> None:
    if not tokens:
        raise TextError(f"The router sends {layer.name} no token of the {text}.", "Choose another expert.")


def gather_inputs(
    model: PreTrainedModel,
    layer: Layer,
    calibration: Sequence[Sequence[int]],
    held_out: Sequence[Sequence[int]],
    report: OnProgress,
) -> LayerInputs:
    hessian, magnitudes, peaks, kept, tokens = HessianSum(layer.inputs, model.device), [], [], [], 0
    for done, X in enumerate(inputs_of(model, layer, [*calibration, *held_out])):
        if done >= len(calibration):
            kept.append(X)
        elif len(X):
            tokens += len(X)
            hessian.add(X)
            magnitudes.append(X.abs().sum(0))
            peaks.append(X.abs().amax(0))
        report(Progress("Reading", done + 1, len(calibration) + len(held_out), "samples"))
    check_used(layer, tokens, "calibration")
    check_used(layer, sum(map(len, kept)), "held-out text")
    return LayerInputs(
        hessian.total(), torch.stack(magnitudes).sum(0) / tokens, torch.stack(peaks).amax(0), tokens, torch.cat(kept)
    )


def some_rows(W: Tensor, most: int) -> Tensor:
    """Up to `most` rows, spread evenly."""
    return W[:: -(-len(W) // most)]


def sampled_weight(model: PreTrainedModel, layer: Layer) -> Tensor:
    W = some_rows(weight_of(model.get_submodule(layer.name)), max(16, MOST_WEIGHTS // layer.inputs))
    return W.to(model.device).float()


def layer_recipe(
    structure: Structure,
    layer: Layer,
    method: str,
    bits: int | None,
    group_size: int | str,
    symmetric: bool,
    grid: str = "int",
) -> Recipe:
    """The settings, checked against this layer and spelt out."""
    recipe = Recipe(method=one_layer_stack("tried here", method), grid=grid, bits=bits, group_size=group_size)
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


def layer_inputs(study: "Study", layer: Layer, report: OnProgress) -> LayerInputs:
    """Layers that read one input share these, and the last few are kept."""
    calibration, structure = study.calibration or study.calibrate(), study.structure
    group = next(group for group in structure.all_linear_groups if layer in group.layers)
    kept = study.calibration_cache.get(LayerInputs, {})
    if (inputs := kept.pop(group, None)) is None:
        most = None if is_expert(layer.name) else MICROSCOPE_TOKENS_PER_INPUT * structure.widest_input
        windows = at_most(calibration, most).windows
        inputs = gather_inputs(study.model, layer, windows, [w.ids for w in study.held_out.windows], report)
    study.calibration_cache[LayerInputs] = dict([*kept.items(), (group, inputs)][-KEPT_LAYER_INPUTS:])
    return inputs
