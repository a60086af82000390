"""Spend a budget of bits where they remove the most KL.

Each layer's sensitivity, the KL that it causes, is estimated once, on a quick proxy at 4 bits. One more bit halves
the step of its grid, and so leaves a quarter of that. `knapsack` then chooses the widths.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from qworkbench.core.errors import SettingError
from qworkbench.grids import GRIDS
from qworkbench.grids.common.scheme import Scheme
from qworkbench.models.images import ImageWindow
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.structure.blocks import Layer, Structure
from qworkbench.models.structure.experts import experts_path
from qworkbench.models.structure.patterns import covered, matches
from qworkbench.planning.embeddings import planned_embeddings
from qworkbench.planning.knapsack import Option, greedy
from qworkbench.planning.resolve import kept_layers, resolved, scheme_of
from qworkbench.recipe import Recipe
from qworkbench.recipe.recipe import BUDGET_SETTINGS, WIDTHS

PROXY_BITS = 4
PROXY_TOKENS = 4096
TRACED_TOKENS, TRACED_LENGTH = 4096, 256
# With four levels, clipping adds to what the step alone would predict.
TWO_BIT_PENALTY = 1.4

Unit = tuple[Layer, ...]


def sensitivity_at(bits: int, sensitivity: float) -> float:
    return sensitivity * 4.0 ** (PROXY_BITS - bits) * (TWO_BIT_PENALTY if bits == 2 else 1)


def at_one_width(recipe: Recipe) -> Recipe:
    """The recipe without its budget."""
    plain: dict[str, Any] = {**dict.fromkeys(BUDGET_SETTINGS), "bits": PROXY_BITS}
    plain["head_method"] = recipe.head_method if recipe.head_bits or recipe.embedding_bits else None
    if not replace(recipe, **plain, max_tokens=None, propagate=None).calibrated:
        plain |= {"max_tokens": None, "propagate": None}
    return replace(recipe, **plain)


def proxy_recipe(recipe: Recipe) -> Recipe:
    """The same transforms and groups, with a quick solver. It corrects for no other layer, so each error is its own."""
    stack = recipe.stack
    transforms = [method.name for method in (stack.rotation, stack.scaling) if method]
    solver, settings = (["clip", "gptq"], {"damping": 0.1}) if stack.solver.calibrated else ([stack.solver.name], {})
    kept: dict[str, Any] = {name: getattr(recipe, name) for name in ("group_size", "symmetric", "skip")}
    if recipe.group_size != "auto":  # it may fit only the layers that have none of their own
        kept["overrides"] = {
            p: {"group_size": o["group_size"]} for p, o in recipe.overrides.items() if "group_size" in o
        }
    return Recipe(method="+".join([*transforms, *solver]), bits=PROXY_BITS, method_settings=settings, **kept)


def traced_windows(windows: Sequence[Sequence[int]]) -> list[Sequence[int]]:
    """The tails of windows, as the proxy was fitted to their starts. Each keeps its first token, in case it is BOS."""
    chosen = windows[:: max(1, len(windows) * TRACED_LENGTH // TRACED_TOKENS)]
    return [w if isinstance(w, ImageWindow) else [w[0], *w[1:][1 - TRACED_LENGTH :]] for w in chosen]


def pins(recipe: Recipe, layers: Sequence[Layer]) -> set[str]:
    """The layers whose width an override fixes."""
    fixing = [
        pattern for pattern, own in recipe.overrides.items() if "bits" in own or not GRIDS[own.get("grid", "int")].plain
    ]
    return {layer.name for layer in layers if covered(layer.name, fixing)}


def spend(
    recipe: Recipe, loaded: LoadedModel, structure: Structure, sensitivities: Mapping[str, float] | None
) -> Recipe:
    """An ordinary recipe, with an override for each layer that differs. Without `sensitivities`, all count alike."""
    layers, scale_bits = kept_layers(recipe, structure), 8 * loaded.stored_dtype.itemsize
    plain = at_one_width(recipe)
    sized = resolved(plain, layers, 1)
    plain = replace(plain, group_size=sized.group_size, overrides=sized.overrides)
    schemes, tables = {layer: scheme_of(plain, layer) for layer in layers}, planned_embeddings(sized, loaded.model)
    widths, pinned = recipe.widths or WIDTHS, pins(recipe, layers)
    sensitivity = {layer: sensitivities[layer.name] if sensitivities else layer.size for layer in layers}

    bits, free = {layer: schemes[layer].bits for layer in layers}, []
    for unit in units_of(structure, schemes, bool(recipe.fused_alike)):
        unpinned = tuple(layer for layer in unit if layer.name not in pinned)
        fixed = [bits[layer] for layer in unit if layer.name in pinned]
        bits |= dict.fromkeys(unpinned, max(fixed, default=widths[0]))
        free += [] if fixed else [unit]

    def cost(layer: Layer, scheme: Scheme) -> int:
        return scheme.stored_bits(layer.outputs, layer.inputs, scale_bits)

    weights = sum(layer.size for layer in (*layers, *tables))
    least = sum(cost(layer, replace(schemes[layer], bits=bits[layer])) for layer in layers)
    least += sum(cost(layer, scheme) for layer, scheme in tables.items())
    left = (recipe.target_bits or 0) * weights - least
    if left < 0:
        raise SettingError(
            f"target_bits is {recipe.target_bits:g}, and the least possible is {least / weights:.3f}, with scales"
            f"{''.join(f' and the {table.role} at {scheme.bits} bits' for table, scheme in tables.items())}.",
            "Raise it, use larger groups, or pin fewer layers.",
        )

    def option(unit: Unit, width: int) -> Option:
        extra = sum(
            cost(la, replace(schemes[la], bits=width)) - cost(la, replace(schemes[la], bits=bits[la])) for la in unit
        )
        return Option(extra, sum(sensitivity_at(width, sensitivity[layer]) for layer in unit))

    chosen = greedy([[option(unit, width) for width in widths] for unit in free], left)
    bits |= {layer: widths[index] for unit, index in zip(free, chosen, strict=True) for layer in unit}
    return _with_widths(plain, {layer: width for layer, width in bits.items() if layer.name not in pinned}, structure)


def units_of(structure: Structure, schemes: Collection[Layer], fused_alike: bool) -> list[Unit]:
    """The sets of layers that get one width. vLLM joins the layers of a linear group, and all of a block's experts."""
    if not fused_alike:
        return [(layer,) for layer in schemes]
    units: dict[int | str, list[Layer]] = {}
    for index, linear_group in enumerate(structure.all_linear_groups):
        for layer in (layer for layer in linear_group.layers if layer in schemes):
            units.setdefault(experts_path(layer.name) or index, []).append(layer)
    return [tuple(unit) for unit in units.values()]


def _with_widths(recipe: Recipe, bits: Mapping[Layer, int], structure: Structure) -> Recipe:
    counts = [*bits.values()]
    usual = max(sorted(set(counts)), key=counts.count, default=PROXY_BITS)
    overrides = {pattern: dict(own) for pattern, own in recipe.overrides.items()}
    for layer, width in bits.items():
        if width != usual:
            overrides.setdefault(short_name(layer.name, structure), {})["bits"] = width
    return replace(recipe, bits=usual, overrides=overrides)


def short_name(name: str, structure: Structure) -> str:
    """A pattern for this layer or module alone: from its block's number on, if that is enough."""
    parts = name.split(".")
    short = ".".join(parts[next((i for i, part in enumerate(parts) if part.isdecimal()), 0) :])
    others = (other for other in structure.layers if short in other and not matches(name, other))
    return name if any(matches(short, other) for other in others) else short
