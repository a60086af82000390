"""Each way in which a recipe can fail to fit a model."""

from collections.abc import Iterable, Mapping
from typing import Any

from qworkbench.core.errors import choices, some
from qworkbench.formats.common.spec import Contents
from qworkbench.grids.common.options import rounding_options
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.structure.blocks import Layer, Structure
from qworkbench.models.structure.patterns import covered, matches
from qworkbench.planning.resolve import settings_of
from qworkbench.recipe import Recipe
from qworkbench.recipe.layers import layer_contradiction


def find_conflicts(recipe: Recipe, loaded: LoadedModel, structure: Structure, contents: Contents) -> list[str]:
    conflicts = [*_pattern_conflicts(recipe, loaded, structure), *_scheme_conflicts(recipe, contents)]
    conflicts += _group_conflicts(contents)
    if names := [layer.name for layer, scheme in contents.items() if layer.inputs % (scheme.kind.super_block or 1)]:
        conflicts.append(
            f"The K grids need inputs in multiples of 256, unlike those of {some(names, 1)}. "
            "Give such layers another grid, such as 'q4_0' or 'q8_0'."
        )
    if not contents:
        conflicts.append("The recipe skips every layer. Skip fewer.")
    byte_scales = any(scheme.kind.scale_bits == 8 and not scheme.kind.super_block for scheme in contents.values())
    in_fp8 = any(text.startswith("fp8") for text in (*recipe.input_roundings, recipe.kv_cache or ""))
    if loaded.model.device.type == "mps" and (in_fp8 or byte_scales):
        conflicts.append("This recipe computes with 8-bit floats, which MPS lacks. Load the model with device='cpu'.")
    experts = [layer for block in structure.blocks for layer in block.expert_layers if layer in contents]
    if any(_needs_a_range(settings_of(recipe, layer)) for layer in experts):
        conflicts.append("An expert may see no token to fix a range by. Use a scale for each token, or skip 'experts'.")
    return conflicts + [conflict for method in recipe.stack for conflict in method.conflicts(loaded, structure)]


def _needs_a_range(settings: Mapping[str, Any]) -> bool:
    """Whether a layer's input is rounded by something that calibration has to find."""
    if not settings["activations"]:
        return False
    return settings["static_activations"] or rounding_options("activations", settings["activations"]).centred


def _pattern_conflicts(recipe: Recipe, loaded: LoadedModel, structure: Structure) -> list[str]:
    def unmatched(what: str, patterns: Iterable[str], names: Iterable[str]) -> list[str]:
        parts = dict.fromkeys(layer.projection.split(".")[-1] for layer in structure.layers.values())
        return [
            f"The {what} pattern {pattern!r} matches no layer that is quantized. {choices(pattern, parts)}"
            for pattern in patterns
            if not any(matches(pattern, name) for name in names)
        ]

    # Skipping what is not quantized anyway, such as lm_head, is harmless, and other tools require it.
    conflicts = unmatched("skip", recipe.skip, [name for name, _ in loaded.model.named_modules()])
    conflicts += unmatched("override", recipe.overrides, [n for n in structure.layers if not covered(n, recipe.skip)])
    if left := [name for name in structure.unsupported if not covered(name, recipe.skip)]:
        conflicts.append(
            f"{some(left)} cannot be quantized: only linear layers and routed experts can. "
            "Skip them to leave them in float."
        )
    return conflicts


def _scheme_conflicts(recipe: Recipe, layers: Iterable[Layer]) -> list[str]:
    """Each override was checked by itself when the recipe was made. Here two may meet in one layer."""
    problems = {layer_contradiction(settings_of(recipe, layer), recipe.stack): layer.name for layer in layers}
    return [
        f"The overrides for {name} contradict each other. {problem[0]}" for problem, name in problems.items() if problem
    ]


def _group_conflicts(contents: Contents) -> list[str]:
    misfits: dict[tuple[int, int], list[str]] = {}
    for layer, scheme in contents.items():
        if scheme.group_size and layer.inputs % scheme.group_size:
            misfits.setdefault((scheme.group_size, layer.inputs), []).append(layer.name)
    fitting = [str(g) for g in range(16, 257, 16) if all(layer.inputs % g == 0 for layer in contents)]
    return [
        f"Groups of {group} do not divide the {inputs} inputs of {some(names, 1)}. "
        f"These fit: {', '.join([*fitting, repr('channel')])}."
        for (group, inputs), names in misfits.items()
    ]
