"""Fit a recipe to a model and a format, and list every conflict before any work is done."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from qworkbench.errors import SettingError, choices, some
from qworkbench.formats import default_format, find_format, obstacles
from qworkbench.formats.format import Contents
from qworkbench.models.devices import free_memory
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.structure import Layer, Structure
from qworkbench.pipeline.quarot import can_rotate, is_tied
from qworkbench.quant.hadamard import has_hadamard
from qworkbench.recipe import GRIDS, METHODS, Recipe, Scheme, matches
from qworkbench.recipe.methods import stack_settings
from qworkbench.recipe.recipe import layer_contradiction
from qworkbench.results.base import size
from qworkbench.results.calibration import Calibration
from qworkbench.results.plan import Plan
from qworkbench.text.calibration import DEFAULT_SAMPLES, DEFAULT_SEQ_LEN

AUTO_GROUPS = (128, 64, 32)
AMPLE_TOKENS_PER_INPUT = 10
REGULARISER_POWERS = {"ridge": 2 / 3, "damping": 1 / 2}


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
    tokens = min(tokens, recipe.max_tokens or tokens)
    plan = _plan(recipe, loaded, structure, tokens, format)
    if plan.conflicts:
        mended = _mended(recipe, structure, find_format(plan.format).bits if format else range(2, 9))
        if not _plan(mended, loaded, structure, tokens, format).conflicts:
            return replace(plan, suggestion=mended)
    return plan


def _plan(asked: Recipe, loaded: LoadedModel, structure: Structure, tokens: int, format_name: str | None) -> Plan:
    kept = [layer for layer in structure.layers.values() if not _covered(layer.name, asked.skip)]
    recipe = _resolved(_regularised(asked, tokens / structure.widest_input), kept)
    contents: Contents = {layer: _scheme(recipe, layer) for layer in kept}
    packed = {} if recipe._stack["solver"] == "float" else contents
    format = find_format(format_name) if format_name else default_format(packed)
    conflicts = [*_pattern_conflicts(recipe, loaded, structure), *_scheme_conflicts(recipe, contents)]
    conflicts += _group_conflicts(contents)
    notices = _fused_notices(structure, packed)
    added = 0
    if "rotation" in recipe._stack:
        added = _check_rotation(loaded, structure, conflicts, notices)
    if recipe.max_tokens and recipe.max_tokens < structure.widest_input:
        notices.append(
            f"max_tokens is {recipe.max_tokens:,}, fewer than the {structure.widest_input:,} inputs of the widest "
            "layer, so the result will be poor. Raise it."
        )
    if recipe._simulations:
        notices.append(
            f"Simulated: {', '.join(recipe._simulations)}. The loss in quality is real, but nothing gets faster or "
            "smaller by it, and no format here can save it."
        )
    if not kept:
        conflicts.append("The recipe skips every layer. Skip fewer.")
    if asked.group_size == "auto" and recipe.group_size == "channel" and recipe.bits != 8:
        notices.append(f"None of the group sizes {AUTO_GROUPS} fits every layer, so each channel has one scale.")
    if format_name:
        conflicts += obstacles(format, packed, recipe)
    elif packed and not recipe._simulations and obstacles(format, packed, recipe):
        notices.append("No packed format holds this variant, so it can be saved only as 'dense'.")

    dtype = loaded.stored_dtype
    weights = sum(layer.outputs * layer.inputs for layer in packed)
    bits = sum(s.stored_bits(layer.outputs, layer.inputs, 8 * dtype.itemsize) for layer, s in packed.items())
    packed_bytes = sum(format.layer_bytes(layer, scheme, dtype) for layer, scheme in packed.items())
    memory = bits // 8 + added * 2 * loaded.model.dtype.itemsize + _working_memory(recipe, loaded, structure, tokens)
    if memory > (free := free_memory(loaded.model.device)):
        conflicts.append(
            f"The job needs about {size(memory)}, and {loaded.model.device} has {size(free)} free. "
            "Calibrate on fewer or shorter samples, remove variants, or use method='rtn'."
        )
    return Plan(
        recipe=recipe,
        format=format.name,
        layers={layer.name: scheme for layer, scheme in contents.items()},
        skipped=tuple(name for name in (*structure.layers, *structure.unsupported) if _covered(name, recipe.skip)),
        bytes=loaded.stored_bytes + (added - weights) * dtype.itemsize + packed_bytes,
        original_bytes=loaded.stored_bytes,
        bits_per_weight=bits / weights if weights else 8.0 * dtype.itemsize,
        share=weights * dtype.itemsize / loaded.stored_bytes,
        memory=memory,
        conflicts=tuple(conflicts),
        notices=tuple(notices),
    )


def _covered(name: str, patterns: Iterable[str]) -> bool:
    return any(matches(pattern, name) for pattern in patterns)


def _regularised(recipe: Recipe, tokens_per_input: float) -> Recipe:
    """The corrected method fits the calibration text, so the less text there is, the less it is trusted."""
    if recipe._stack["solver"] != "corrected":
        return recipe
    shortfall, usual = max(1.0, AMPLE_TOKENS_PER_INPUT / tokens_per_input), METHODS["corrected"].settings
    powers = {name: power for name, power in REGULARISER_POWERS.items() if getattr(recipe, name) is None}
    raised: dict[str, Any] = {name: round(usual[name] * shortfall**power, 2) for name, power in powers.items()}
    return replace(recipe, **raised)


def _resolved(recipe: Recipe, layers: list[Layer]) -> Recipe:
    """Spell out what "auto" and None stand for, so that the saved recipe means the same for ever."""

    def group_size(settings: Mapping[str, Any], members: list[Layer]) -> int | str:
        if settings["group_size"] != "auto":
            return settings["group_size"]
        fitting = (g for g in AUTO_GROUPS if all(layer.inputs % g == 0 for layer in members))
        # 8 bits gain little from groups.
        return GRIDS[settings["grid"]].group_size or ("channel" if settings["bits"] == 8 else next(fitting, "channel"))

    overrides = {pattern: dict(settings) for pattern, settings in recipe.overrides.items()}
    for pattern, settings in overrides.items():
        if "group_size" in settings:
            members = [layer for layer in layers if matches(pattern, layer.name)]
            settings["group_size"] = group_size(recipe._layer_settings([settings]), members)
    own_size = [pattern for pattern, settings in overrides.items() if "group_size" in settings]
    others = [layer for layer in layers if not _covered(layer.name, own_size)]
    unset = {name: value for name, value in stack_settings(recipe._stack).items() if getattr(recipe, name) is None}
    return replace(recipe, group_size=group_size(recipe._layer_settings([]), others), overrides=overrides, **unset)


def _settings_of(recipe: Recipe, layer: Layer) -> dict[str, Any]:
    return recipe._layer_settings([own for pattern, own in recipe.overrides.items() if matches(pattern, layer.name)])


def _scheme(recipe: Recipe, layer: Layer) -> Scheme:
    own = _settings_of(recipe, layer)
    group_size = None if own["group_size"] == "channel" else own["group_size"]
    return Scheme(own["bits"], group_size, own["symmetric"], own["grid"], "hqq" in recipe._stack.values())


def _scheme_conflicts(recipe: Recipe, layers: Iterable[Layer]) -> list[str]:
    """Each override was checked by itself when the recipe was made. Here two may meet in one layer."""
    problems = {layer_contradiction(_settings_of(recipe, layer), recipe.method): layer.name for layer in layers}
    return [
        f"The overrides for {name} contradict each other. {problem[0]}" for problem, name in problems.items() if problem
    ]


def _check_rotation(loaded: LoadedModel, structure: Structure, conflicts: list[str], notices: list[str]) -> int:
    """Adds what has to be said of a rotation, and returns the number of parameters that it adds."""
    if not can_rotate(structure):
        conflicts.append(
            "'quarot' needs blocks whose layers all read the residual stream through a norm or add to it "
            "directly, and this model's do not. Leave it out."
        )
    if not has_hadamard(structure.width):
        notices.append(f"No Hadamard matrix of size {structure.width} is at hand, so part of the rotation is random.")
    if not is_tied(loaded.model):
        return 0
    added = loaded.model.get_input_embeddings().weight.numel()
    notices.append(
        f"Rotating unties the head from the embeddings, which adds {size(added * loaded.stored_dtype.itemsize)}."
    )
    return added


def _pattern_conflicts(recipe: Recipe, loaded: LoadedModel, structure: Structure) -> list[str]:
    def unmatched(what: str, patterns: Iterable[str], names: Iterable[str]) -> list[str]:
        parts = dict.fromkeys(layer.projection.split(".")[-1] for layer in structure.layers.values())
        return [
            f"The {what} pattern {pattern!r} matches no layer that is quantized. {choices(pattern, parts)}"
            for pattern in patterns
            if not any(matches(pattern, name) for name in names)
        ]

    # Skipping what is never quantized, such as lm_head, is harmless, and other tools require it.
    conflicts = unmatched("skip", recipe.skip, [name for name, _ in loaded.model.named_modules()])
    conflicts += unmatched("override", recipe.overrides, [n for n in structure.layers if not _covered(n, recipe.skip)])
    if left := [name for name in structure.unsupported if not _covered(name, recipe.skip)]:
        conflicts.append(
            f"{some(left)} cannot be quantized: only linear layers that see every token can. "
            "Skip them to leave them in float."
        )
    return conflicts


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


def _fused_notices(structure: Structure, contents: Contents) -> list[str]:
    mixed = {
        ", ".join(layer.projection for layer in stage.layers): None
        for block in structure.blocks
        for stage in block.stages
        if len({contents.get(layer) for layer in stage.layers}) > 1
    }
    return [
        f"{names} are not all stored alike. transformers loads that, but vLLM joins them into one matrix and does not."
        for names in mixed
    ]


def _working_memory(recipe: Recipe, loaded: LoadedModel, structure: Structure, tokens: int) -> int:
    """Only one block is worked on at a time, so depth does not come into it."""
    stages = [stage for block in structure.blocks for stage in block.stages]
    weights = max((sum(layer.outputs * layer.inputs for layer in stage.layers) for stage in stages), default=0)
    block = max(sum(layer.outputs * layer.inputs for layer in block.layers) for block in structure.blocks)
    float32_copies = 8 * weights + block * (3 * recipe._transforms + 12 * ("tuning" in recipe._stack))
    if recipe._stack["solver"] == "float":
        float32_copies += block * len(structure.blocks) * loaded.model.dtype.itemsize // 4
    if not recipe._calibrated:
        return 4 * float32_copies
    float32_copies += 6 * structure.widest_input**2
    # The stream, the attention's output and one wide input; and the original's side for a corrected target.
    per_token = structure.width * (7 if recipe._stack["solver"] == "corrected" else 4) + structure.widest_input
    return 4 * float32_copies + tokens * per_token * loaded.model.dtype.itemsize


def _mended(recipe: Recipe, structure: Structure, widths: Iterable[int]) -> Recipe:
    """The recipe with the changes that most conflicts call for."""

    def mend(settings: Mapping, members: list[Layer]) -> dict:
        mended = dict(settings)
        if "bits" in mended and settings.get("grid", recipe.grid) == "int":
            mended["bits"] = min(widths, key=lambda bits: (abs(bits - settings["bits"]), -bits))
        group = mended.get("group_size")
        if isinstance(group, int) and any(layer.inputs % group for layer in members):
            mended["group_size"] = "auto"
        return mended

    layers = list(structure.layers.values())
    names = [*structure.layers, *structure.unsupported]
    skip = [pattern for pattern in recipe.skip if any(matches(pattern, name) for name in names)]
    blocks = [f"{block.path}." for block in structure.blocks]
    left = (name for name in structure.unsupported if not _covered(name, skip))
    skip += dict.fromkeys(name.removeprefix(path) for name in left for path in blocks if name.startswith(path))
    covered = {pattern: [layer for layer in layers if matches(pattern, layer.name)] for pattern in recipe.overrides}
    overrides = {pattern: mend(recipe.overrides[pattern], members) for pattern, members in covered.items() if members}
    own = mend({"bits": recipe.bits, "group_size": recipe.group_size}, layers)
    return replace(recipe, skip=skip, overrides=overrides, **own)
