"""Fit a recipe to a model and a format, and list every conflict before any work is done."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from qworkbench.errors import SettingError
from qworkbench.formats import default_format, find_format
from qworkbench.formats.cargo import Cargo, Contents, float_layers
from qworkbench.formats.own import OWN
from qworkbench.models.devices import free_memory
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.structure import Structure
from qworkbench.pipeline.allocate import allocated, at_one_width
from qworkbench.pipeline.conflicts import find_conflicts, mended
from qworkbench.pipeline.ends import end_conflicts, planned_ends
from qworkbench.pipeline.memory import Amount, remedy, working_memory
from qworkbench.pipeline.resolve import AUTO_GROUPS, resolved, scheme_of
from qworkbench.quant.activations import Rounding
from qworkbench.quant.hadamard import has_hadamard
from qworkbench.recipe import Recipe, covered
from qworkbench.recipe.recipe import WIDTHS
from qworkbench.results.base import size
from qworkbench.results.calibration import Calibration
from qworkbench.results.plan import Plan
from qworkbench.runtime.ends import is_tied
from qworkbench.runtime.own_text import chat_opening
from qworkbench.text.calibration import DEFAULT_SAMPLES, DEFAULT_SEQ_LEN
from qworkbench.text.chats import has_template

NOT_FOR_VLLM = "transformers loads that, but vLLM joins them into one matrix and does not."


def make_plan(
    recipe: Recipe | None,
    loaded: LoadedModel,
    structure: Structure,
    calibration: Calibration | None,
    format: str | None,
) -> Plan:
    recipe = Recipe() if recipe is None else recipe
    if not isinstance(recipe, Recipe):
        raise SettingError(f"{recipe!r} is not a recipe.", "Write one like qw.Recipe(bits=4).")
    tokens = calibration.tokens if calibration else DEFAULT_SAMPLES * loaded.window_length(DEFAULT_SEQ_LEN)
    tokens = min(tokens, recipe.max_tokens or tokens) + (recipe.own_tokens or 0)
    longest = max(map(len, calibration.windows)) if calibration else loaded.window_length(DEFAULT_SEQ_LEN)
    amount = Amount(tokens, longest)
    plan = _plan(recipe, loaded, structure, amount, format)
    if plan.conflicts:
        nearest = mended(
            recipe, structure, find_format(plan.format).bits if format or recipe.target_bits else range(2, 9)
        )
        if not _plan(nearest, loaded, structure, amount, format).conflicts:
            return replace(plan, suggestion=nearest)
    return plan


def spend(recipe: Recipe, loaded: LoadedModel, structure: Structure, harms: Mapping[str, float] | None) -> Recipe:
    """The ordinary recipe that a budget comes to."""
    kept = [layer for layer in structure.layers.values() if not covered(layer.name, recipe.skip)]
    ends = planned_ends(resolved(at_one_width(recipe), kept, 1), loaded.model)
    return allocated(recipe, structure, ends, 8 * loaded.stored_dtype.itemsize, harms)


def _budget_plan(
    asked: Recipe, loaded: LoadedModel, structure: Structure, amount: Amount, format_name: str | None
) -> Plan:
    """Which layer gets which width is not known until work is done. Spread evenly, they take the same room."""
    plan = _plan(at_one_width(asked), loaded, structure, amount, format_name)
    conflicts, widths = [], asked.widths or WIDTHS
    if not plan.conflicts:
        try:
            plan = _plan(spend(asked, loaded, structure, None), loaded, structure, amount, format_name)
        except SettingError as error:
            conflicts.append(str(error))
    held = find_format(plan.format).bits
    if not {*widths} <= {*held}:
        conflicts.append(f"{plan.format} holds only some of the budget's widths. Set widths={[*held]}.")
    budget: dict[str, Any] = {
        "target_bits": asked.target_bits,
        "widths": widths,
        "fused_alike": bool(asked.fused_alike),
    }
    recipe = replace(plan.recipe, bits=None, overrides=asked.overrides, max_tokens=asked.max_tokens, **budget)
    notices = [notice for notice in plan.notices if not notice.endswith(NOT_FOR_VLLM)]
    if not asked.fused_alike:
        notices.append(
            "Layers that vLLM joins into one matrix may get different widths. For vLLM, set fused_alike=True."
        )
    return replace(plan, recipe=recipe, conflicts=(*conflicts, *plan.conflicts), notices=tuple(notices))


def _plan(asked: Recipe, loaded: LoadedModel, structure: Structure, amount: Amount, format_name: str | None) -> Plan:
    if asked.target_bits:
        return _budget_plan(asked, loaded, structure, amount, format_name)
    kept = [layer for layer in structure.layers.values() if not covered(layer.name, asked.skip)]
    recipe = resolved(asked, kept, amount.tokens / structure.widest_input)
    contents: Contents = {layer: scheme_of(recipe, layer) for layer in kept}
    ends = planned_ends(recipe, loaded.model)
    packed = {} if recipe._stack["solver"] == "float" else {**contents, **ends}
    cargo = _foreseen(recipe, loaded, packed)
    format = find_format(format_name) if format_name else default_format(cargo)
    conflicts = find_conflicts(recipe, loaded, structure, contents) + end_conflicts(recipe, loaded.model)
    notices = [*_fused_notices(structure, packed), *_recipe_notices(recipe, structure)]
    if recipe.own_tokens and has_template(loaded.tokenizer) and not chat_opening(loaded):
        notices.append("The model will write no chats of its own: its template fails, or has too long an opening.")
    added = 0
    if "rotation" in recipe._stack and is_tied(loaded.model):
        added = loaded.model.get_input_embeddings().weight.numel()
        extra = size(added * loaded.stored_dtype.itemsize)
        notices.append(f"Rotating unties the head from the embeddings, which adds {extra}.")
    if asked.group_size == "auto" and recipe.group_size == "channel" and any(s.bits < 8 for s in packed.values()):
        notices.append(f"None of the group sizes {AUTO_GROUPS} fits every layer, so each channel has one scale.")
    conflicts += (unheld := format.conflicts(cargo))
    if not format_name and format is OWN:
        notices.append("No standard format holds this variant, so it is saved in our own layout, for qw.load alone.")
    if not unheld:
        notices += format.cautions(cargo)

    dtype = loaded.stored_dtype
    weights = sum(layer.outputs * layer.inputs for layer in packed)
    bits = sum(s.stored_bits(layer.outputs, layer.inputs, 8 * dtype.itemsize) for layer, s in packed.items())
    packed_bytes = sum(format.layer_bytes(layer, scheme, dtype) for layer, scheme in packed.items())
    memory = bits // 8 + working_memory(recipe, loaded, structure, amount)
    if memory > (free := free_memory(loaded.model.device)):
        conflicts.append(
            f"The job needs about {size(memory)}, and {loaded.model.device} has {size(free)} free. {remedy(recipe)}"
        )
    return Plan(
        recipe=recipe,
        format=format.name,
        layers={layer.name: scheme for layer, scheme in {**contents, **ends}.items()},
        skipped=tuple(name for name in (*structure.layers, *structure.unsupported) if covered(name, recipe.skip)),
        bytes=loaded.stored_bytes + (added - weights) * dtype.itemsize + packed_bytes,
        original_bytes=loaded.stored_bytes,
        bits_per_weight=bits / weights if weights else 8.0 * dtype.itemsize,
        share=weights / (loaded.stored_bytes / dtype.itemsize + added),
        memory=memory,
        conflicts=tuple(conflicts),
        notices=tuple(notices),
    )


def _foreseen(recipe: Recipe, loaded: LoadedModel, packed: Contents) -> Cargo:
    names, roundings = {layer.name for layer in packed}, {}
    if recipe.activations:
        rounding = Rounding(recipe.activations, peak=1.0 if recipe.static_activations else None)
        roundings = {layer.name: rounding for layer in packed if not layer.end}
    extras = [words for words in recipe._simulations if "activations" not in words]
    floats = [name for name in float_layers(loaded.model) if name not in names]
    return Cargo(loaded.model.config, loaded.tokenizer, packed, floats, roundings, extras)


def _recipe_notices(recipe: Recipe, structure: Structure) -> Iterator[str]:
    if recipe._simulations:
        yield (
            f"Simulated: {', '.join(recipe._simulations)}. The loss in quality is real, but nothing gets faster or "
            "smaller by it here."
        )
    if recipe.max_tokens and recipe.max_tokens < structure.widest_input:
        yield (
            f"max_tokens is {recipe.max_tokens:,}, fewer than the {structure.widest_input:,} inputs of the widest "
            "layer, so the result will be poor. Raise it."
        )
    if "rotation" in recipe._stack and not has_hadamard(structure.width):
        yield f"No Hadamard matrix of size {structure.width} is at hand, so part of the rotation is random."


def _fused_notices(structure: Structure, contents: Contents) -> list[str]:
    mixed = {
        ", ".join(layer.projection for layer in stage.layers): None
        for block in structure.blocks
        for stage in block.stages
        if len({contents.get(layer) for layer in stage.layers}) > 1
    }
    return [f"{names} are not all stored alike. {NOT_FOR_VLLM}" for names in mixed]
