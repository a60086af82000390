"""How much each layer's error matters to the predictions: estimated for all, and measured for some."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from transformers import PreTrainedModel

from qworkbench.core.errors import SettingError, choices
from qworkbench.core.progress import OnProgress, Progress
from qworkbench.data.evaluation import Evaluation
from qworkbench.measures.layer_errors import bases_of, counterpart
from qworkbench.measures.swapping import Judge, run_trials
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.structure.bases import Bases
from qworkbench.models.structure.blocks import Structure
from qworkbench.models.structure.patterns import checked_pattern, matches
from qworkbench.pipeline.sensitivity import estimate_sensitivity
from qworkbench.results.sensitivity import Sensitivity


def swappable(variant: LoadedModel, name: str, structure: Structure) -> Bases:
    """The variant's bases, once it is known that each of its layers can change places with the original's."""
    for layer in structure.dense_layers.values():
        counterpart(variant.model, layer, name)
    return bases_of(variant, name)


def units_of(measure: Any, structure: Structure) -> dict[str, list[str]]:
    """The layers in each thing to be measured, by its name, in the model's order."""
    if measure is None:
        return {}
    if measure == "blocks":
        return {block.path: [la.name for la in block.all_layers] for block in structure.blocks}
    patterns = measure if isinstance(measure, list | tuple) else ["*" if measure == "layers" else measure]
    for pattern in map(checked_pattern, patterns):
        if not any(matches(pattern, name) for name in structure.dense_layers):
            known = ["blocks", "layers", *structure.dense_layers]
            raise SettingError(f"measure cannot be {pattern!r}, which matches no layer.", choices(pattern, known))
    return {name: [name] for name in structure.dense_layers if any(matches(pattern, name) for pattern in patterns)}


def estimate(
    original: PreTrainedModel,
    variant: LoadedModel,
    structure: Structure,
    text: Evaluation,
    name: str,
    colour: int,
    report: OnProgress,
) -> Sensitivity:
    bases, windows = swappable(variant, name, structure), [window.ids for window in text.windows]
    paths = [block.path for block in structure.blocks]
    sensitivities = estimate_sensitivity(
        original, variant.model, bases, structure.dense_layers | structure.layers, windows, report, blocks=paths
    )
    by_layer, by_block = ({key: sensitivities[key] for key in keys} for keys in (structure.dense_layers, paths))
    return Sensitivity(name, colour, structure.layout, by_layer, by_block, {}, {}, None, text.protocol, text.notices)


def measuring(
    so_far: Sensitivity,
    original: PreTrainedModel,
    variant: LoadedModel,
    structure: Structure,
    text: Evaluation,
    units: Mapping[str, Sequence[str]],
    report: OnProgress,
) -> Iterator[Sensitivity]:
    """`so_far` with one more of these units measured each time."""
    units = {unit: layers for unit, layers in units.items() if unit not in so_far.only}
    if not units:
        return
    report(Progress("Swapping layers", 0, len(units), "trials"))
    name, bases = so_far.variant, bases_of(variant, so_far.variant)
    judge = Judge(original, [window.ids for window in text.windows], slice(None))
    rounded = [{layer: bases.in_original_terms(layer, variant.model) for layer in each} for each in units.values()]
    restored = [{layer: bases.in_variant_terms(layer, original) for layer in each} for each in units.values()]
    only = run_trials(name, original, structure, judge, rounded)
    all_but = run_trials(name, variant.model, structure, judge, [{}, *restored])
    result = replace(so_far, whole=next(all_but))
    for done, (unit, alone, without) in enumerate(zip(units, only, all_but, strict=True), 1):
        result = replace(result, only={**result.only, unit: alone}, all_but={**result.all_but, unit: without})
        yield result
        report(Progress("Swapping layers", done, len(units), "trials", result))
