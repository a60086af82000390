"""The sections `quant` and `ignored_layers`, as one recipe for one model."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from qworkbench.compat.lightcompress.methods import METHODS, Reading, add_online_rotations
from qworkbench.compat.lightcompress.quantizers import activation_settings, cache_setting, weight_settings
from qworkbench.compat.lightcompress.sections import REQUIRED, Section
from qworkbench.core.errors import SettingError, choices, some
from qworkbench.grids.common.options import grid_options, spelt
from qworkbench.methods.common.stack import Stack
from qworkbench.models.structure.blocks import Layer, Structure
from qworkbench.models.structure.patterns import matches
from qworkbench.planning.resolve import kept_layers, settings_of
from qworkbench.recipe import Recipe

# By quant_out and true_sequential.
_PROPAGATE = {(True, True): "all", (True, False): "between_blocks", (False, True): "within_blocks"}
_MOST_BLOCKS = 1000


def read_recipe(
    file: Section, seed: int, structure: Structure | None, batches: int
) -> tuple[Recipe, Mapping[str, str | None]]:
    """The recipe, and the folders for AWQ's findings. Without a `structure`, it is not yet fitted to a model."""
    quant = _language(file.section("quant", required=True))
    method, special = quant.choice("method", METHODS), quant.section("special")
    for section in (quant, special):  # where it used to stand
        section.pass_over("quant_type")
    skip, mixes = _ignored(file.section("ignored_layers"), structure), []
    mix_bits = quant.section("mix_bits")
    for setting in map(mix_bits.section, mix_bits.keys):
        if setting.switch("do_quant", True):
            mixes.append((setting, _mixed_patterns(setting, structure)))
        else:
            skip += _mixed_patterns(setting, structure)
            setting.pass_over("weight", "act")

    owners = [quant, *(setting for setting, _ in mixes)]
    layers = [weight_settings(owner.section("weight", required=True)) for owner in owners]
    acts = [owner.section("act") for owner in owners]
    reading = Reading(special, layers, any(acts), batches, seed)
    METHODS[method](reading)
    if method != "Quarot":
        add_online_rotations(reading)
    static_ranges = set()
    for layer, act in zip(layers, acts, strict=True):
        rounding, static = activation_settings(act, reading.centred)
        layer |= {"grid_options": spelt(layer["grid_options"]), **rounding}
        static_ranges |= {static} - {None}
    if len(static_ranges) > 1:
        raise SettingError("Static activations are all calibrated in one way here.", "Give each the same calib_algo.")

    overrides: dict[str, dict[str, Any]] = {}
    for (_, patterns), layer in zip(mixes, layers[1:], strict=True):
        # Settings that no layer departs from are left out. The others are spelt out, since overrides may overlap.
        own = {key: value for key, value in layer.items() if any(other[key] != value for other in layers)}
        overrides |= dict.fromkeys(patterns, own | {"bits": layer["bits"]})
    usual = Stack(reading.settings["method"]).values
    recipe = Recipe(
        **{key: value for key, value in reading.settings.items() if value != usual.get(key)},
        **layers[0],
        static_range=next(iter(static_ranges), None),
        kv_cache=cache_setting(quant.section("kvcache")),
        skip=list(dict.fromkeys(skip)),
        overrides=overrides,
    )
    if recipe.calibrated:
        seen = quant.switch("quant_out"), special.switch("true_sequential")
        recipe = replace(recipe, propagate=_PROPAGATE.get(seen, "none"))
    else:
        quant.pass_over("quant_out")
        special.pass_over("true_sequential")
    return (_fitted(recipe, reading, structure) if structure else recipe), reading.findings


def _language(quant: Section) -> Section:
    for key in ("vision", "audio", "video_gen"):
        quant.cannot_honour(key, "only language models are quantized here")
    quant = quant.section("language") if "language" in quant else quant
    quant.cannot_honour("token_reduction", "no tokens are dropped here")
    return quant


def _ignored(section: Section, structure: Structure | None) -> list[str]:
    blocks: list[int] = []
    for item in section.items("block_ids"):
        found = re.fullmatch(r"(\d{1,4})(?:\s*-\s*(\d{1,4}))?", str(item).strip())
        if not found or not int(found[1]) <= int(found[2] or found[1]) < _MOST_BLOCKS:
            section.refuse("block_ids", "Give numbers and rising ranges, as in [4, 5, 15-23].")
        blocks += range(int(found[1]), int(found[2] or found[1]) + 1)
    names = section.items("layer_names")
    if names and not blocks:
        section.notify(f"{section.name('layer_names')} counts only within block_ids, and there are none.")
    patterns = [p for name in names or [None] for p in _patterns(section, "layer_names", name, blocks, structure)]
    for key in ("speical_names", "special_names"):  # LightCompress spells it the first way
        patterns += [p for name in section.items(key) for p in _patterns(section, key, name, None, structure)]
    return patterns


def _mixed_patterns(setting: Section, structure: Structure | None) -> list[str]:
    patterns = []
    for item in setting.items("layer_name", REQUIRED):
        found = re.fullmatch(r"([^#]+?)(?:#(\d{1,4}(?:-\d{1,4})*))?", str(item).strip())
        if not found:
            setting.refuse("layer_name", "Give names such as down_proj, or down_proj#0-1-2 for some blocks.")
        blocks = [int(index) for index in found[2].split("-")] if found[2] else None
        patterns += _patterns(setting, "layer_name", found[1], blocks, structure)
    return patterns


def _patterns(
    section: Section, key: str, name: Any, blocks: list[int] | None, structure: Structure | None
) -> list[str]:
    """For the layers of this name, or all of them; in these blocks, or in all."""
    name = None if name is None else str(name)
    if structure is None:
        tail = f".*.{name.split('.')[-1]}" if name else ""
        return [str(name)] if blocks is None else [f"layers.{index}{tail}" for index in blocks]
    if name is not None and not any(matches(name, layer) for layer in structure.layers):
        known = {layer.projection.split(".")[-1]: None for layer in structure.layers.values()}
        section.refuse(key, f"The model has no layer {name!r}. {choices(name.split('.')[-1], known)}")
    if blocks is None:
        return [str(name)]
    depth = len(structure.blocks)
    if missing := [str(index) for index in blocks if index >= depth]:
        section.notify(
            f"The model has {depth} blocks, so those numbered {some(missing, 8)} in {section.path} are ignored."
        )
    chosen = [structure.blocks[index] for index in blocks if index < depth]
    if name is None:
        return [block.path for block in chosen]
    return [layer.name for block in chosen for layer in block.all_layers if matches(name, layer.name)]


def _fitted(recipe: Recipe, reading: Reading, structure: Structure) -> Recipe:
    kept = kept_layers(recipe, structure)
    overrides = {p: own for p, own in recipe.overrides.items() if any(matches(p, layer.name) for layer in kept)}
    recipe, changes = replace(recipe, overrides=overrides), dict[Layer, dict[str, Any]]()
    places = {layer: place for block in structure.blocks for place, layer in enumerate(block.layers)}
    if reading.float_columns and any(layer not in places for layer in kept):
        reading.special.refuse("owq", "n_outs has no counts for experts. Turn owq off, or ignore the experts.")
    if reading.float_columns and len(reading.float_columns) != (wanted := max(places.values()) + 1):
        names = ", ".join(layer.projection for layer in structure.blocks[0].layers)
        reading.special.refuse("n_outs", f"Give {wanted} counts, for {names}.")
    for layer in kept:
        own, changes[layer] = settings_of(recipe, layer), {}
        options = grid_options(own["grid_options"])
        if isinstance(own["group_size"], int) and own["group_size"] > layer.inputs:
            changes[layer]["group_size"] = "channel"
            reading.special.notify(
                "Layers with fewer inputs than a group get a scale for each row, as in LightCompress."
            )
        if isinstance(options.down, int) and layer.outputs % min(options.down, layer.outputs):
            reading.special.refuse(
                "axis",
                f"Its groups run along the outputs, and {options.down} does not divide the {layer.outputs} of "
                f"{layer.name}. Change group_size.",
            )
        if reading.float_columns:
            if (count := reading.float_columns[places[layer]]) >= layer.inputs:
                reading.special.refuse("n_outs", f"{layer.name} has only {layer.inputs} inputs.")
            changes[layer]["grid_options"] = spelt(replace(options, float_columns=count))
    for pattern, own in _briefly(changes):
        while pattern in overrides:  # another spelling, so that both hold and this one comes last
            pattern = f"{pattern}*"
        overrides[pattern] = own
    return replace(recipe, overrides=overrides)


def _briefly(changes: Mapping[Layer, dict[str, Any]]) -> Iterable[tuple[str, dict[str, Any]]]:
    """Overrides for these changes: one for a projection if all its layers agree, or else one for each layer."""
    for projection in dict.fromkeys(layer.projection for layer in changes):
        own = {layer.name: change for layer, change in changes.items() if layer.projection == projection}
        first = next(iter(own.values()))
        patterns = {projection: first} if all(change == first for change in own.values()) else own
        yield from ((pattern, change) for pattern, change in patterns.items() if change)
