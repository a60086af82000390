"""The other models that LightCompress scores and saves, each worked out from the finished variant.

A variant records every change of basis, so the float weights that it was rounded from can be made again from the
original's. Nothing has to be calibrated twice.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from qworkbench.grids.common.scales import best_ratios
from qworkbench.hardware.memory_maps import release_pages
from qworkbench.layers.packed_linear import PackedLinear, effective_weight
from qworkbench.layers.simulation import preparation_of, unroute_attention
from qworkbench.methods import awq
from qworkbench.methods.common.method import METHODS
from qworkbench.methods.common.ranges import Fit
from qworkbench.models.linear import bias_of, float_layer, weight_of
from qworkbench.models.loaded import shared_copy
from qworkbench.models.offload import apply_offload, bring, offload_of
from qworkbench.models.structure.bases import Bases
from qworkbench.models.structure.blocks import Layer
from qworkbench.planning.resolve import fit_of
from qworkbench.recipe import Recipe
from qworkbench.study import Study
from qworkbench.study.variant import Variant

_GRID = ("grid", "bits", "group_size", "symmetric")


@torch.no_grad()
def transformed(study: Study, variant: Variant, recipe: Recipe) -> Variant:
    """Scaled, rotated and clamped, with nothing rounded and no online rotations."""
    model = _plain_copy(variant)
    for layer in _block_by_block(study, model):
        W = _unrounded(study, variant, layer)
        if recipe.awq_clip == "clamp" and (found := _clips(W, variant, recipe, layer)):
            W = awq.clipped(W, *found)
        _set_float(model, layer, W)
    methods = [method.name for method in (recipe.stack.rotation, recipe.stack.scaling) if method]
    kept = {*_GRID, "skip", *(name for method in methods for name in METHODS[method].settings())}
    kept -= {"awq_clip", "mirrored_clip", "online_rotations"}
    settings = {name: getattr(recipe, name) for name in kept}
    own = Recipe(method="+".join([*methods, "float"]), **settings) if methods else None
    return _derived("transformed", variant, model, own)


@torch.no_grad()
def weights_only(study: Study, variant: Variant, recipe: Recipe) -> Variant:
    """The rounded weights in float, with any online rotation multiplied back into them."""
    model = _plain_copy(variant)
    for layer in _block_by_block(study, model):
        module = variant.model.get_submodule(layer.name)
        _set_float(model, layer, preparation_of(module).rotation.undo(effective_weight(module)))
    changes: dict[str, Any] = {"activations": None, "static_activations": False, "static_range": None}
    overrides = {p: {key: own[key] for key in own if key not in changes} for p, own in recipe.overrides.items()}
    changes |= {"overrides": overrides, "online_rotations": None}
    return _derived("weights_only", variant, model, _changed(without_cache(recipe), changes))


def _block_by_block(study: Study, model: Any) -> Iterator[Layer]:
    """Every layer. A streamed block goes back to disk as soon as its layers have been replaced."""
    for block in study.structure.blocks:
        yield from (layer for layer in block.all_layers if not layer.is_router_or_gate)
        if (offload := offload_of(module := model.get_submodule(block.path))) and offload.streamed:
            bring(module, torch.device("cpu"), offload.stored)
        apply_offload(module)
        release_pages()


def with_float_cache(variant: Variant, recipe: Recipe) -> Variant:
    model = shared_copy(variant.model)
    for module in model.modules():
        if preparation_of(module).rounding and not module._forward_pre_hooks:
            vars(module)["preparation"] = preparation_of(module).without_rounding()
    if not recipe.online_rotations:
        unroute_attention(model)
    return _derived("fake_quant_wo_kv", variant, model, without_cache(recipe))


def without_cache(recipe: Recipe) -> Recipe:
    return _changed(recipe, {"kv_cache": None})


@torch.no_grad()
def findings(study: Study, variant: Variant, recipe: Recipe, kind: str) -> dict[str, Tensor]:
    """AWQ's "scales" or "clips", as `pipeline.findings` stores them."""
    layers = study.structure.layers
    if kind == "scales":
        inputs = (variant.loaded.bases or Bases()).inputs
        return {
            name: basis.undo(torch.ones(layers[name].inputs, dtype=torch.float32)) for name, basis in inputs.items()
        }
    clips = {name: _clips(_unrounded(study, variant, layer), variant, recipe, layer) for name, layer in layers.items()}
    return {name: found[1] for name, found in clips.items() if found}


def _unrounded(study: Study, variant: Variant, layer: Layer) -> Tensor:
    bases, W = variant.loaded.bases or Bases(), weight_of(study.model.get_submodule(layer.name)).float()
    return bases.output(layer.name).writer(bases.input(layer.name).reader(W))


def _clips(W: Tensor, variant: Variant, recipe: Recipe, layer: Layer) -> tuple[Fit, Tensor] | None:
    """Of the ratios that AWQ tries, those which give the layer's scales."""
    if not isinstance(module := variant.model.get_submodule(layer.name), PackedLinear):
        return None
    fit, mirrored = fit_of(recipe, layer, module.scheme, variant.loaded.stored_dtype), bool(recipe.mirrored_clip)
    sizes = module.quantized_weight().qparams.sizes.to(W.device)

    def distance(ratio: float) -> Tensor:
        return (fit(awq.clipped(W, fit, awq.bound_ratios(W, fit, ratio, mirrored))).sizes - sizes).abs()

    return fit, awq.bound_ratios(W, fit, best_ratios(awq.CLIP_RATIOS, distance), mirrored)


def _changed(recipe: Recipe, changes: dict[str, Any]) -> Recipe:
    changed = replace(recipe, propagate=None, **changes)
    return replace(changed, propagate=recipe.propagate) if changed.calibrated else changed


def _plain_copy(variant: Variant) -> Any:
    model = shared_copy(variant.model)
    unroute_attention(model)
    return model


def _set_float(model: Any, layer: Layer, W: Tensor) -> None:
    """A new module, so that no hook of the old one is left."""
    old: nn.Module = model.get_submodule(layer.name)
    bias, held = bias_of(old), old.words if isinstance(old, PackedLinear) else weight_of(old)
    dtype = model.dtype if bias is None else bias.dtype
    model.set_submodule(layer.name, float_layer(W.to(held.device, dtype).contiguous(), bias, layer.conv1d))


def _derived(name: str, variant: Variant, model: Any, recipe: Recipe | None) -> Variant:
    vars(model).pop("save_pretrained", None)  # the variant's refusal, which a float model has no need of
    origin = f"Derived from a variant that was made with {variant.recipe!r}."
    provenance = replace(variant.provenance, recipe=recipe, notices=(origin,))
    return Variant(name, replace(variant.loaded, model=model), provenance)
