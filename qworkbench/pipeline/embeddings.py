"""Quantize a model's embeddings and head. They go first, so that its blocks can make up for the embeddings' error."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from qworkbench.formats.gguf.blocks import FOR_INTEGERS, TYPES
from qworkbench.formats.gguf.writer import float_embeddings
from qworkbench.formats.spec import Contents
from qworkbench.grids.qparams import QuantizedWeight
from qworkbench.grids.scales import full_range_grid, search_grid
from qworkbench.layers.embeddings import is_plain, is_tied, name_of, pack_embeddings
from qworkbench.methods.common.hessian import Factor, HessianSum, factor
from qworkbench.methods.gptq import gptq
from qworkbench.models.hooks import input_of, rows
from qworkbench.models.linear import weight_of
from qworkbench.models.structure.blocks import Layer
from qworkbench.models.structure.catcher import BlockInputCatcher
from qworkbench.pipeline.solve import finite
from qworkbench.planning.resolve import AUTO_GROUPS
from qworkbench.recipe import GRIDS, Recipe, Scheme, covered

HEAD_TOKENS_PER_INPUT = 8
WEIGHTS_AT_ONCE = 2**22
DAMPING = 0.1


def stays_tied(recipe: Recipe, model: PreTrainedModel) -> bool:
    return is_tied(model) and "rotation" not in recipe._stack


def planned_embeddings(recipe: Recipe, model: PreTrainedModel) -> Contents:
    """The ends that a recipe quantizes. A tied pair is one matrix, which goes by the embeddings' name."""
    widths = {"embeddings": recipe.embedding_bits, "head": recipe.head_bits}
    if stays_tied(recipe, model):
        widths = {"embeddings": recipe.embedding_bits or recipe.head_bits}
    ends = {}
    for end, bits in widths.items():
        module = model.get_output_embeddings() if end == "head" else model.get_input_embeddings()
        if bits and module is not None:
            name, (outputs, inputs) = name_of(model, module), weight_of(module).shape
            sizes = (size for size in (recipe.group_size, *AUTO_GROUPS) if isinstance(size, int) and inputs % size == 0)
            ends[Layer(name, name, outputs, inputs, conv1d=False, role=end)] = _gguf_scheme(
                recipe, bits, inputs
            ) or Scheme(bits, next(sizes, None), True)
    return ends


def _gguf_scheme(recipe: Recipe, bits: int, inputs: int) -> Scheme | None:
    """Beside blocks on one of GGUF's grids, the ends go on one too."""
    grids = [recipe.grid, *FOR_INTEGERS.values(), "q6_k"] if recipe.grid in TYPES else []
    fitting = (grid for grid in grids if GRIDS[grid].bits == bits and inputs % (GRIDS[grid].super_block or 32) == 0)
    return next(map(Scheme.of_grid, fitting), None)


def with_gguf_embeddings(recipe: Recipe, model: PreTrainedModel) -> Recipe:
    """GGUF's default: 8 bits for each end that the recipe neither skips nor gives a width."""
    if recipe._stack["solver"] == "float":
        return recipe
    ends, tied = float_embeddings(model, recipe), stays_tied(recipe, model)
    if tied and (recipe.head_bits or recipe.embedding_bits):
        return recipe
    head = "head" in ends or (bool(ends) and is_tied(model) and not tied)  # a rotation unties them
    return replace(
        recipe,
        embedding_bits=recipe.embedding_bits or (8 if "embeddings" in ends else None),
        head_bits=recipe.head_bits or (8 if head else None),
    )


def embedding_conflicts(recipe: Recipe, model: PreTrainedModel) -> list[str]:
    conflicts, tied = [], stays_tied(recipe, model)
    if tied and recipe.head_bits and recipe.embedding_bits and recipe.head_bits != recipe.embedding_bits:
        conflicts.append("This model's head and embeddings are one matrix, with one width. Set only head_bits.")
    for setting, module in (
        ("embedding_bits", model.get_input_embeddings()),
        ("head_bits", model.get_output_embeddings()),
    ):
        wanted = (recipe.head_bits or recipe.embedding_bits) if tied else getattr(recipe, setting)
        if wanted and module is not None and covered(name := name_of(model, module), recipe.skip):
            conflicts.append(f"The recipe both skips {name} and gives it a width. Leave one out.")
        if wanted and not is_plain(module):
            conflicts.append(
                f"This model's {type(module).__name__} does more than a plain layer, so it cannot be quantized. "
                f"Leave out {'head_bits and embedding_bits' if tied else setting}."
            )
    return conflicts


def head_factor(model: PreTrainedModel, final_streams: Iterable[Tensor]) -> Factor:
    """The factored Hessian of the head's input. It stops reading streams once it has enough tokens."""
    catcher, width, tokens = BlockInputCatcher(model), weight_of(model.get_output_embeddings()).shape[1], 0
    hessian = HessianSum(width, model.device)
    for stream in final_streams:
        X = rows(input_of(catcher.model.get_output_embeddings(), partial(catcher.logits, stream)))
        hessian.add(X)
        if (tokens := tokens + len(X)) >= HEAD_TOKENS_PER_INPUT * width:
            break
    return factor(finite(hessian.total(), "The calibration input of the head"), DAMPING)


def quantize_embeddings(
    model: PreTrainedModel, ends: Contents, factored: Factor | None, dtype: torch.dtype, tick: Callable[[float], None]
) -> None:
    """With a `factored` Hessian, the head is solved by GPTQ. Embeddings of their own have no input to go by."""
    tied, solved = is_tied(model), {}
    for done, (layer, scheme) in enumerate(ends.items()):
        W = finite(weight_of(model.get_submodule(layer.name)), f"The weight of {layer.name}")
        pieces = W.split(max(1, WEIGHTS_AT_ONCE // layer.inputs))
        parts: list[QuantizedWeight] = []
        for piece in pieces:
            tick((done + len(parts) / len(pieces)) / len(ends))
            parts.append(_solve(piece.float(), scheme, factored if tied or layer.role == "head" else None, dtype))
        solved[layer.role] = QuantizedWeight.stacked(parts)
    pack_embeddings(model, solved.get("embeddings"), solved.get("embeddings" if tied else "head"))


def _solve(W: Tensor, scheme: Scheme, factored: Factor | None, dtype: torch.dtype) -> QuantizedWeight:
    importance = W.new_ones(W.shape[1]) if factored is None else factored.importance
    # With so many levels, clipping never pays.
    grid = full_range_grid(W, scheme, dtype) if scheme.bits > 6 else search_grid(W, importance, scheme, dtype)
    return grid.round(W) if factored is None else gptq(W, factored, grid)
