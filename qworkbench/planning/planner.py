"""Fit a recipe to a model and a format, and list every conflict before any work is done."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from qworkbench.core.display import size
from qworkbench.core.errors import SettingError
from qworkbench.data.calibration import DEFAULT_SAMPLES, DEFAULT_SEQ_LEN
from qworkbench.data.calibration_set import Calibration
from qworkbench.formats.common.format import FORMATS
from qworkbench.formats.common.runtimes import VLLM, Target, readers_of
from qworkbench.formats.common.saved import Readers
from qworkbench.formats.common.spec import CheckpointSpec, Contents
from qworkbench.layers.embeddings import is_tied
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.offload import is_streamed
from qworkbench.models.structure.blocks import Structure
from qworkbench.models.structure.patterns import covered
from qworkbench.planning.budget import at_one_width, pins, spend
from qworkbench.planning.conflicts import find_conflicts
from qworkbench.planning.embeddings import embedding_conflicts, planned_embeddings
from qworkbench.planning.foresight import foreseen
from qworkbench.planning.memory import Amount, find_need
from qworkbench.planning.plan import Plan
from qworkbench.planning.resolve import AUTO_GROUPS, kept_layers, resolved, scheme_of
from qworkbench.planning.size_plan import size_plan
from qworkbench.planning.suggestions import nearest_fit
from qworkbench.recipe import Recipe
from qworkbench.recipe.recipe import WIDTHS

NOT_FOR_VLLM = "transformers loads that, but vLLM joins them into one matrix and does not."


def make_plan(
    recipe: Recipe | None,
    loaded: LoadedModel,
    structure: Structure,
    calibration: Calibration | None,
    format: str | None,
    runtime: str | None = None,
) -> Plan:
    recipe = Recipe() if recipe is None else recipe
    if not isinstance(recipe, Recipe):
        raise SettingError(f"{recipe!r} is not a recipe.", "Write one like qw.Recipe(bits=4).")
    tokens = calibration.tokens if calibration else DEFAULT_SAMPLES * loaded.window_length(DEFAULT_SEQ_LEN)
    tokens = min(tokens, recipe.max_tokens or tokens) + recipe.stack.solver.extra_tokens
    longest = max(map(len, calibration.windows)) if calibration else loaded.window_length(DEFAULT_SEQ_LEN)
    target = Target.named(format, runtime)
    planned = partial(_plan, loaded=loaded, structure=structure, amount=Amount(tokens, longest), target=target)
    plan = planned(recipe)
    if not plan.conflicts or recipe.sized:
        return replace(plan, _readers=Readers) if plan.conflicts else plan
    widths = target.widths(FORMATS[plan.format]) if format or runtime or recipe.target_bits else range(2, 9)
    nearest = nearest_fit(recipe, structure, target, widths, lambda other: not planned(other).conflicts)
    if nearest and target.format:
        nearest = target.format.adapt(nearest, loaded.model)
    return replace(plan, suggestion=nearest, _readers=Readers)


def _budget_plan(asked: Recipe, loaded: LoadedModel, structure: Structure, amount: Amount, target: Target) -> Plan:
    """Which layer gets which width is not known until work is done. Spread evenly, they take the same room."""
    plan = _plan(at_one_width(asked), loaded, structure, amount, target, budget=asked)
    conflicts, widths, notices = [], asked.widths or WIDTHS, list(plan.notices)
    if not plan.conflicts:
        try:
            # What is said of the layers' widths comes from the plan above, since these are only stand-ins.
            sized = _plan(spend(asked, loaded, structure, None), loaded, structure, amount, Target(target.format))
            plan = replace(sized, format=plan.format, _readers=plan._readers)
        except SettingError as error:
            conflicts.append(str(error))
    held = target.widths(FORMATS[plan.format])
    if not {*widths} <= {*held}:
        conflicts.append(f"{plan.format} holds only some of the budget's widths. Set widths={[*held]}.")
    budget: dict[str, Any] = {
        "target_bits": asked.target_bits,
        "widths": widths,
        "fused_alike": bool(asked.fused_alike),
        # What a format gives the embeddings and the head is no part of the budget.
        "head_bits": asked.head_bits,
        "embedding_bits": asked.embedding_bits,
    }
    recipe = replace(plan.recipe, bits=None, overrides=asked.overrides, max_tokens=asked.max_tokens, **budget)
    if not asked.fused_alike and FORMATS[plan.format] in VLLM.formats:
        (conflicts if target.runtime and target.runtime.joins_layers else notices).append(
            "Layers that vLLM joins into one matrix may get different widths. For vLLM, set fused_alike=True."
        )
    return replace(plan, recipe=recipe, conflicts=(*conflicts, *plan.conflicts), notices=tuple(notices))


def _plan(
    asked: Recipe,
    loaded: LoadedModel,
    structure: Structure,
    amount: Amount,
    target: Target,
    budget: Recipe | None = None,
) -> Plan:
    amount = replace(amount, for_proxy=True) if asked.budgeted else amount
    if asked.sized:
        return size_plan(asked, loaded, structure, target, lambda own, at: _plan(own, loaded, structure, amount, at))
    if asked.target_bits:
        return _budget_plan(asked, loaded, structure, amount, target)
    for format in FORMATS.values():
        asked = format.adapt(asked, loaded.model) if format is target.format or format.owns(asked.grid) else asked
    kept = kept_layers(asked, structure)
    recipe = resolved(asked, kept, amount.tokens / structure.widest_input)
    contents: Contents = {layer: scheme_of(recipe, layer) for layer in kept}
    by_role = planned_embeddings(recipe, loaded.model)
    packed = {} if not recipe.stack.solver.rounds else by_role if recipe.unpackable else {**contents, **by_role}
    spec = foreseen(recipe, loaded, kept, packed)
    format = target.format_for(spec)
    conflicts = find_conflicts(recipe, loaded, structure, contents) + embedding_conflicts(recipe, loaded.model)
    notices = _fused_notices(structure, packed) if target.runtime is None and format in VLLM.formats else []
    notices += _recipe_notices(recipe, structure)
    notices += [notice for method in recipe.stack for notice in method.notices(loaded, structure)]
    added = 0
    if recipe.stack.rotation and is_tied(loaded.model):
        added = loaded.model.get_input_embeddings().weight.numel()
        extra = size(added * loaded.stored_dtype.itemsize)
        notices.append(f"Rotating unties the head from the embeddings, which adds {extra}.")
    if asked.group_size == "auto" and recipe.group_size == "channel" and any(s.bits < 8 for s in packed.values()):
        notices.append(f"None of the group sizes {AUTO_GROUPS} fits every layer, so each channel has one scale.")
    if budget:
        spec = _at_any_widths(spec, budget, target.widths(format), structure)
    conflicts += target.conflicts(format, spec)
    notices += [] if target.format or format.runtimes else format.why_chosen(spec)

    dtype = loaded.stored_dtype
    weights = sum(layer.size for layer in packed)
    bits = sum(s.stored_bits(layer.outputs, layer.inputs, 8 * dtype.itemsize) for layer, s in packed.items())
    packed_bytes = sum(format.layer_bytes(layer, scheme, dtype) for layer, scheme in packed.items())
    need = find_need(recipe, loaded, structure, amount, bits // 8)
    conflicts += need.conflicts
    return Plan(
        recipe=recipe,
        format=format.name,
        layers={layer.name: scheme for layer, scheme in {**contents, **by_role}.items()},
        skipped=tuple(name for name in (*structure.layers, *structure.unsupported) if covered(name, recipe.skip)),
        bytes=loaded.stored_bytes + (added - weights) * dtype.itemsize + packed_bytes,
        original_bytes=loaded.stored_bytes,
        bits_per_weight=bits / weights if weights else 8.0 * dtype.itemsize,
        share=weights / (loaded.stored_bytes / dtype.itemsize + added),
        memory=need.bytes,
        streamed=is_streamed(loaded.model),
        activations=need.activations,
        blocks_stay=need.blocks_stay,
        conflicts=tuple(conflicts),
        notices=tuple(notices),
        _readers=cache(partial(readers_of, format, spec)),
    )


def _at_any_widths(spec: CheckpointSpec, budget: Recipe, held: Sequence[int], structure: Structure) -> CheckpointSpec:
    """A runtime has to read whatever a budget may choose. So neighbours that are free to differ are made to."""
    widths = [bits for bits in budget.widths or WIDTHS if bits in held] or held
    free = {layer for layer in spec.layers if not layer.role}
    free -= {structure.layers[name] for name in pins(budget, [*free])}
    layers = dict(spec.layers)
    for index, block in enumerate(structure.blocks):
        # Each expert has a sensitivity of its own, so it may differ from the next.
        experts = [(number, group) for wave in block.routed for number, group in enumerate(wave)]
        for first, linear_group in (*((0, group) for group in block.linear_groups), *experts):
            for place, layer in enumerate((each for each in linear_group.layers if each in free), first):
                turn = index + (0 if budget.fused_alike else place)
                layers[layer] = replace(layers[layer], bits=widths[turn % len(widths)])
    return replace(spec, layers=layers)


def _recipe_notices(recipe: Recipe, structure: Structure) -> Iterator[str]:
    if recipe.simulations:
        yield (
            f"Simulated: {', '.join(recipe.simulations)}. The loss in quality is real, but nothing gets faster or "
            "smaller by it here."
        )
    if recipe.max_tokens and recipe.max_tokens < structure.widest_input:
        yield (
            f"max_tokens is {recipe.max_tokens:,}, fewer than the {structure.widest_input:,} inputs of the widest "
            "layer, so the result will be poor. Raise it."
        )


def _fused_notices(structure: Structure, contents: Contents) -> list[str]:
    mixed = {
        ", ".join(layer.projection for layer in linear_group.layers): None
        for linear_group in structure.all_linear_groups
        if len({contents.get(layer) for layer in linear_group.layers if not layer.is_router_or_gate}) > 1
    }
    return [f"{names} are not all stored alike. {NOT_FOR_VLLM}" for names in mixed]
