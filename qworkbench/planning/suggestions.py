"""From a recipe that does not fit, the nearest one that does; and what a target decides for a recipe that does."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from qworkbench.core.errors import SettingError
from qworkbench.formats.common.format import Format
from qworkbench.formats.common.runtimes import Target
from qworkbench.formats.common.vllm import JOINED
from qworkbench.grids import GRIDS
from qworkbench.models.structure.blocks import Layer, Structure
from qworkbench.models.structure.patterns import covered, matches
from qworkbench.planning.resolve import kept_layers, settings_of
from qworkbench.recipe import Recipe
from qworkbench.recipe.recipe import WIDTHS, amended

Change = Callable[[Recipe], Recipe]


def nearest_fit(
    recipe: Recipe, structure: Structure, target: Target, widths: Sequence[int], fits: Callable[[Recipe], bool]
) -> Recipe | None:
    """Make every change that a target might call for, and then take back each that it can do without."""

    def changed(changes: Sequence[Change]) -> Recipe:
        result = recipe
        for change in changes:
            with suppress(SettingError):  # another setting stands in its way
                result = change(result)
        result = _mended(result, structure, widths)
        return in_whole_blocks(target.format.tailor(result) if target.format else result, structure)

    with suppress(SettingError):
        if fits(plain := changed([])):
            return plain
        changes = _changes(structure) if target != Target() else []
        if not changes or not fits(changed(changes)):
            return None
        for change in list(changes):
            if fits(changed(fewer := [other for other in changes if other is not change])):
                changes = fewer
        return changed(changes)
    return None


def tailored(recipe: Recipe, format: Format, target: Target) -> Recipe:
    """The recipe, with what it leaves open chosen to suit the target."""
    if recipe.sized:
        runtime = recipe.runtime or (target.runtime.name if target.runtime else None)
        return replace(recipe, format=format.name, runtime=runtime) if runtime or target.format else recipe
    if recipe.target_bits:
        widths = recipe.widths or [bits for bits in WIDTHS if bits in target.widths(format)]
        joins = format.joins_layers or (target.runtime and target.runtime.joins_layers)
        return replace(
            recipe, widths=widths, fused_alike=(joins or None) if recipe.fused_alike is None else recipe.fused_alike
        )
    own = format.tailor(recipe)
    return own if recipe.group_size in ("auto", GRIDS[own.grid].group_size) else recipe


def _changes(structure: Structure) -> list[Change]:
    """Those that alter the most come first, so that they are the first to be taken back."""

    def unset(**settings: Any) -> Change:
        def change(recipe: Recipe) -> Recipe:
            kept = {p: {key: own[key] for key in own if key not in settings} for p, own in recipe.overrides.items()}
            return replace(recipe, **settings, overrides={pattern: own for pattern, own in kept.items() if own})

        return change

    def with_whole_zeros(recipe: Recipe) -> Recipe:
        method = "+".join(method.name for method in recipe.stack if not method.fits_zeros)
        return amended({key: value for key, value in recipe.to_dict().items() if key != "version"}, {"method": method})

    def with_siblings(recipe: Recipe) -> Recipe:
        """A pattern that picks one of a joined set picks the others too."""

        def siblings(pattern: str) -> list[str]:
            stem, dot, last = pattern.rpartition(".")
            names = [stem + dot + name for parts in JOINED.values() if last in parts for name in parts] or [pattern]
            return [name for name in names if any(matches(name, layer) for layer in structure.layers)]

        skip = [*dict.fromkeys(name for pattern in recipe.skip for name in [pattern, *siblings(pattern)])]
        return replace(
            recipe, skip=skip, overrides={n: own for p, own in recipe.overrides.items() for n in siblings(p)}
        )

    return [
        lambda recipe: replace(recipe, overrides={}),
        with_whole_zeros,
        unset(activations=None, static_activations=False, static_range=None),
        unset(grid_options=None, static_groups=None),
        unset(grid="int"),
        unset(symmetric=True),
        lambda recipe: replace(recipe, head_bits=None, embedding_bits=None, head_grid=None, embedding_grid=None),
        unset(group_size="auto"),
        unset(kv_cache=None),
        unset(online_rotations=None),
        with_siblings,
        lambda recipe: replace(recipe, fused_alike=True if recipe.target_bits else None),
    ]


def _at_widths(recipe: Recipe, widths: Sequence[int]) -> Recipe:
    def nearest(own: Mapping[str, Any]) -> dict[str, Any]:
        if not own.get("bits") or not GRIDS[own.get("grid", recipe.grid)].plain:
            return {}
        return {"bits": min(widths, key=lambda bits: (abs(bits - own["bits"]), -bits))}

    changes = nearest({"bits": recipe.bits})
    if recipe.target_bits and not {*(recipe.widths or WIDTHS)} <= {*widths}:
        changes["widths"] = [bits for bits in recipe.widths or WIDTHS if bits in widths] or [*widths]
    return replace(recipe, overrides={p: {**own, **nearest(own)} for p, own in recipe.overrides.items()}, **changes)


def _mended(recipe: Recipe, structure: Structure, widths: Sequence[int]) -> Recipe:
    """The changes that the model itself calls for, and the format's widths."""

    def grouped(settings: Mapping, members: list[Layer]) -> dict:
        group = settings.get("group_size")
        misfit = isinstance(group, int) and any(layer.inputs % group for layer in members)
        return {**settings, "group_size": "auto"} if misfit else dict(settings)

    layers = list(structure.layers.values())
    names = [*structure.layers, *structure.unsupported]
    blocks = [f"{block.path}." for block in structure.blocks]
    embeddings = ("lm_head", "embed_tokens", "wte")  # skipping these keeps them in float in a GGUF file
    skip = [p for p in recipe.skip if p.endswith(embeddings) or any(matches(p, name) for name in names)]
    left = (name for name in structure.unsupported if not covered(name, skip))
    skip += dict.fromkeys(name.removeprefix(path) for name in left for path in blocks if name.startswith(path))
    kept = [layer for layer in layers if not covered(layer.name, skip)]
    picked = {pattern: [layer for layer in kept if matches(pattern, layer.name)] for pattern in recipe.overrides}
    overrides = {pattern: grouped(recipe.overrides[pattern], members) for pattern, members in picked.items() if members}
    recipe = replace(recipe, skip=skip, overrides=overrides, **grouped({"group_size": recipe.group_size}, kept))
    return _at_widths(recipe, widths)


def in_whole_blocks(recipe: Recipe, structure: Structure) -> Recipe:
    """K grids stay where the width allows them."""
    overrides = dict(recipe.overrides)
    for layer in kept_layers(recipe, structure):
        grid = GRIDS[settings_of(recipe, layer)["grid"]]
        if grid.fallback and layer.inputs % grid.block:
            overrides.pop(layer.projection, None)  # the later of two patterns wins
            overrides[layer.projection] = {"grid": grid.fallback}
    return replace(recipe, overrides=overrides)
