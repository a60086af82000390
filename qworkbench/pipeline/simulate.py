"""Switch on the rounding of a block's activations, and of its keys and values."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from qworkbench.errors import ModelError
from qworkbench.models.shell import Shell
from qworkbench.models.structure import PROBE_TOKENS, Block
from qworkbench.pipeline.solve import finite
from qworkbench.quant.activations import Rounding
from qworkbench.recipe import Recipe
from qworkbench.runtime.simulation import preparation_of, prepare_attention, prepare_input

# With only 15 levels, it pays to clip the largest value a little.
INT4_ACTIVATION_CLIP = 0.9
INT4_CACHE_CLIP = 0.95


def round_inputs(
    layers: Iterable[nn.Module], recipe: Recipe, inputs: Callable[[], Iterator[Tensor]], name: str
) -> None:
    """From now on these layers round their input, so the solver sees it rounded and can make up for that."""
    rounding = Rounding(str(recipe.activations), INT4_ACTIVATION_CLIP if recipe.activations == "int4" else 1.0)
    if recipe.static_activations:
        peak = torch.stack([X.abs().max() for X in inputs()]).max()
        rounding = replace(rounding, peak=float(finite(peak, f"The calibration input of {name}")))
    for layer in layers:
        prepare_input(layer, replace(preparation_of(layer), rounding=rounding))


def round_keys_and_values(model: PreTrainedModel, index: int, block: Block, kind: str) -> None:
    """A model that computes its attention in its own way would ignore this, and seem to lose nothing."""
    module = model.get_submodule(block.path)
    attention = module.get_submodule(block.attention)
    stream, calls = Shell(model).enter(torch.arange(PROBE_TOKENS)[None])
    before = calls[index](module, stream)
    rounding = Rounding(kind, INT4_CACHE_CLIP if kind == "int4" else 1.0)
    prepare_attention(attention, replace(preparation_of(attention), rounding=rounding))
    if torch.equal(calls[index](module, stream), before):
        raise ModelError(
            f"{block.path} does not use transformers' attention functions, so its KV cache cannot be rounded.",
            "Leave out kv_cache.",
        )
