"""Switch on the rounding of a block's activations, and of its keys and values."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from qworkbench.core.errors import ModelError, SettingError
from qworkbench.grids.common.activations import Rounding
from qworkbench.grids.common.options import RoundingOptions, rounding_options
from qworkbench.grids.common.static_ranges import RangeMeter
from qworkbench.hardware.process_group import process_group
from qworkbench.layers.simulation import preparation_of, prepare_attention, prepare_input
from qworkbench.models.finite import finite
from qworkbench.models.hooks import rows
from qworkbench.models.structure.blocks import PROBE_TOKENS, Layer, Structure
from qworkbench.models.structure.catcher import BlockInputCatcher
from qworkbench.planning.resolve import settings_of
from qworkbench.recipe import Recipe

# With only 15 levels, it pays to clip the largest value a little.
INT4_ACTIVATION_CLIP = 0.9
INT4_CACHE_CLIP = 0.95

Inputs = Callable[[], Iterator[Tensor]]


def round_inputs(layers: Mapping[Layer, nn.Module], recipe: Recipe, inputs: Inputs) -> None:
    """From now on these layers round their input, so the solver sees it rounded and can make up for that."""
    alike: dict[tuple[str, bool], list[Layer]] = {}
    for layer in layers:
        own = settings_of(recipe, layer)
        if own["activations"]:
            alike.setdefault((own["activations"], own["static_activations"]), []).append(layer)
    # All are calibrated before any is switched on.
    way = recipe.static_range or "max"
    roundings = {key: _input_rounding(key[0], way if key[1] else None, each[0], inputs) for key, each in alike.items()}
    for key, rounding in roundings.items():
        for module in (layers[layer] for layer in alike[key]):
            prepare_input(module, replace(preparation_of(module), rounding=rounding))


def round_keys_and_values(
    model: PreTrainedModel, structure: Structure, index: int, text: str, run_batches: Callable[[], None]
) -> None:
    """A model that computes its attention in its own way would ignore this, and seem to lose nothing."""
    block = structure.blocks[index]
    module = model.get_submodule(block.path)
    attention = module.get_submodule(block.attention)
    options, plain = rounding_options("kv_cache", text), preparation_of(attention)
    keys = values = _rounding(options, INT4_CACHE_CLIP, structure.head_size, "a head")
    stream, calls = BlockInputCatcher(model).enter(torch.arange(PROBE_TOKENS)[None])
    before = calls[index](module, stream)
    prepare_attention(attention, replace(plain, rounding=Rounding("int2")))
    if torch.equal(calls[index](module, stream), before):
        raise ModelError(
            f"{block.path} does not use transformers' attention functions, so its KV cache cannot be rounded.",
            "Leave out kv_cache.",
        )
    if options.static:
        meters = RangeMeter(options.static), RangeMeter(options.static)
        prepare_attention(attention, replace(plain, rounding=_watcher(meters[0]), value_rounding=_watcher(meters[1])))
        run_batches()
        keys, values = (_fixed(meter, keys, f"The KV cache of {block.path}") for meter in meters)
    own = values if options.static else None
    prepare_attention(attention, replace(plain, rounding=keys, value_rounding=own, recent=options.recent))


@contextmanager
def unrounded(block: nn.Module) -> Iterator[None]:
    """For a while, the block rounds none of its activations, keys and values."""
    held = {module: preparation_of(module) for module in block.modules() if preparation_of(module).rounding}
    try:
        for module, preparation in held.items():
            vars(module)["preparation"] = preparation.without_rounding()
        yield
    finally:
        for module, preparation in held.items():
            vars(module)["preparation"] = preparation


def _input_rounding(text: str, static: str | None, layer: Layer, inputs: Inputs) -> Rounding:
    options, what = rounding_options("activations", text), f"The calibration input of {layer.name}"
    rounding = _rounding(options, INT4_ACTIVATION_CLIP, layer.inputs, layer.name)
    if options.centred:
        bounds = torch.cat([torch.stack([rows(X).amin(0), rows(X).amax(0)]) for X in inputs()])
        high, low = process_group().max(bounds.amax(0)), -process_group().max(-bounds.amin(0))
        rounding = replace(rounding, centres=finite((high + low) / 2, what))
    if not static:
        return rounding
    meter = RangeMeter(static)
    for X in inputs():
        X = X if rounding.centres is None else X - rounding.centres
        meter.add(X if X.dim() > 2 else X[None])  # some families flatten the batch
    return _fixed(meter, rounding, what)


def _rounding(options: RoundingOptions, int4_clip: float, width: int, owner: str) -> Rounding:
    per = max(1, width // options.heads) if options.heads else options.per
    if width % (options.heads or 1) or (isinstance(per, int) and width % min(per, width)):
        raise SettingError(
            f"The {width} channels of {owner} cannot be parted into equal groups for {options.kind}.",
            f"Choose a number that divides {width}.",
        )
    return Rounding(
        options.kind,
        options.clip or (int4_clip if options.kind == "int4" else 1.0),
        symmetric=not options.asymmetric,
        per=per,
        codes=options.codes,
        float_zeros=options.float_zeros,
        searches=options.fit == "mse",
    )


def _fixed(meter: RangeMeter, rounding: Rounding, what: str) -> Rounding:
    meter.pool(process_group().joined)
    finite(meter.bounds, what)
    return meter.fixed(rounding)


def _watcher(meter: RangeMeter) -> Any:
    """Stands in for a rounding, and only looks."""

    def watch(x: Tensor) -> Tensor:
        meter.add(x)
        return x

    return watch
