"""Fit a model into a size: give every tensor the grid that leaves the least KL in all.

The format says which grids each tensor may take, and how many bytes each costs. The KL that each would cause comes
from `pipeline.proxy`. KLs this small add up, so what is left is a knapsack problem.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from qworkbench.core.display import size
from qworkbench.core.errors import SettingError, some
from qworkbench.formats.common.format import Format
from qworkbench.formats.common.runtimes import Target
from qworkbench.formats.common.spec import CheckpointSpec, Contents
from qworkbench.grids import Scheme
from qworkbench.layers.embeddings import is_plain, is_tied
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.structure.blocks import Layer, Structure
from qworkbench.models.structure.experts import experts_path, is_expert, used_share
from qworkbench.models.structure.patterns import covered, matches
from qworkbench.planning import knapsack
from qworkbench.planning.budget import at_one_width, short_name, units_of
from qworkbench.planning.ceiling import Ceiling, ceiling_of, packed_bytes, presets_of
from qworkbench.planning.embeddings import stays_tied, table_layers, table_scheme, table_settings
from qworkbench.planning.foresight import foreseen
from qworkbench.planning.resolve import kept_layers, resolved, scheme_of
from qworkbench.recipe import Recipe

GRID_SETTINGS = ("grid", "bits", "group_size", "symmetric")
USUAL_SPEED = 0.9
HEADER_ENTRY = 256  # more bytes than any format takes to list one tensor
Loss = Callable[[Layer, Scheme], float]


@dataclass(frozen=True)
class Unit:
    """Layers that get one scheme, and those that it may be. None leaves the embeddings or the head in float."""

    layers: tuple[Layer, ...]
    schemes: Sequence[Scheme | None]


def even_loss(layer: Layer, scheme: Scheme) -> float:
    """For a plan, which cannot know better: every weight matters alike, and each bit leaves a quarter of its error."""
    return layer.size * 4.0 ** -(scheme.stored_bits(1, layer.inputs, 16) / layer.inputs)


class SizeSearch:
    """Making one does no work on the weights. It raises if the size cannot be met. `target` has a format."""

    def __init__(self, recipe: Recipe, loaded: LoadedModel, structure: Structure, target: Target) -> None:
        assert target.format
        self.format: Format = target.format
        self._recipe, self._loaded, self._structure, self._target = recipe, loaded, structure, target
        self._layers, self._short_names = kept_layers(recipe, structure), dict[str, str]()
        self._plain = resolved(at_one_width(recipe), self._layers, 1)
        self.units = [*self._layer_units(), *self._table_units()]
        self.ceiling: Ceiling = ceiling_of(recipe, loaded, structure)
        narrowest = {
            la: min(filter(None, unit.schemes), key=lambda s: s.bits) for unit in self.units for la in unit.layers
        }
        self._other_bytes = self.format.other_bytes(loaded, self._spec(narrowest)) + self._untied_bytes()
        costs = [[self._bytes(unit, scheme) for scheme in unit.schemes] for unit in self.units]
        self.smallest, self.largest = (self._other_bytes + sum(map(end, costs)) for end in (min, max))
        if self.ceiling.bytes < self.smallest:
            raise self._too_small()

    def choose(self, loss: Loss, *, timed: bool = True) -> dict[Layer, Scheme]:
        """The layers that are to be quantized, the embeddings and the head among them."""
        items = [
            [
                knapsack.Option(self._bytes(unit, s), sum(loss(la, s) for la in unit.layers) if s else 0)
                for s in unit.schemes
            ]
            for unit in self.units
        ]
        room = self.ceiling.bytes - self._other_bytes
        if limit := timed and self._time_limit(room):
            times = [[self._time(dict.fromkeys(u.layers, s)) if s else 0 for s in u.schemes] for u in self.units]
            chosen = knapsack.best_in_time(items, room, times, limit)
        else:
            chosen = knapsack.best(items, room)
        picked = ((unit, unit.schemes[index]) for unit, index in zip(self.units, chosen, strict=True))
        return {layer: scheme for unit, scheme in picked if scheme for layer in unit.layers}

    def file_bytes(self, chosen: Contents) -> int:
        return self._other_bytes + sum(self._bytes(unit, chosen.get(unit.layers[0])) for unit in self.units)

    def recipe(self, chosen: Mapping[Layer, Scheme]) -> Recipe:
        """An ordinary recipe, with an override for each layer that is not on the commonest scheme."""
        own = {layer: _settings(scheme) for layer, scheme in chosen.items() if not layer.role}
        schemes = Counter(chosen[layer] for layer in own if chosen[layer].grid in (self.format.grids or ()))
        usual = _settings(schemes.most_common(1)[0][0] if schemes else Scheme(4, None, True))
        if "group_size" in usual:  # the embeddings and the head go by the recipe's own
            usual["group_size"] = self._plain.group_size
        kept = {p: {k: v for k, v in o.items() if k not in GRID_SETTINGS} for p, o in self._recipe.overrides.items()}
        overrides = {pattern: settings for pattern, settings in kept.items() if settings}
        for layer, settings in own.items():
            if differing := {key: value for key, value in settings.items() if value != usual.get(key)}:
                pattern = self._pattern(layer)
                overrides[pattern] = overrides.pop(pattern, {}) | differing
        tables: dict[str, Any] = dict.fromkeys(("head_bits", "head_grid", "embedding_bits", "embedding_grid"))
        for layer, scheme in ((layer, scheme) for layer, scheme in chosen.items() if layer.role):
            name = "head" if layer.role == "head" else "embedding"
            tables |= {f"{name}_bits": scheme.bits, f"{name}_grid": None if scheme.kind.plain else scheme.grid}
        tables["head_method"] = self._recipe.head_method if any(tables.values()) else None
        fixed: dict[str, Any] = {"bits": None, "group_size": "auto", "symmetric": None} | usual
        return replace(at_one_width(self._recipe), **fixed, **tables, overrides=overrides)

    def _pattern(self, layer: Layer) -> str:
        """For the layer alone; or if it is an expert's, for all in its block that must be alike."""
        if not (experts := experts_path(layer.name)):
            return short_name(layer.name, self._structure)
        if experts not in self._short_names:
            self._short_names[experts] = short_name(experts, self._structure)
        by_projection = self._target.runtime and self._target.runtime.stacks_projections
        return self._short_names[experts] + (f".*.{layer.name.rpartition('.')[2]}" if by_projection else "")

    def _untied_bytes(self) -> int:
        """Rotating gives a tied head a matrix of its own. If that stays in float, no format knows of it yet."""
        model = self._loaded.model
        if not is_tied(model) or stays_tied(self._plain, model) or any(u.layers[0].role == "head" for u in self.units):
            return 0
        return table_layers(self._plain, model)[-1].size * self._loaded.stored_dtype.itemsize + HEADER_ENTRY

    def _bytes(self, unit: Unit, scheme: Scheme | None) -> int:
        dtype = self._loaded.stored_dtype
        return sum(
            self.format.layer_bytes(la, scheme, dtype) if scheme else la.size * dtype.itemsize for la in unit.layers
        )

    def _time(self, contents: Contents) -> float:
        """To decode a token. Embeddings are only looked up, unless they are the head too; most experts rest."""
        read = (layer for layer in contents if layer.role != "embeddings" or is_tied(self._loaded.model))
        used = used_share(self._loaded.model)
        return sum(
            la.size * self.format.decoding_cost(contents[la]) * (used if is_expert(la.name) else 1) for la in read
        )

    def _time_limit(self, room: int) -> float | None:
        """The best grids for their bytes are slow on a CPU. So keep near the speed of the preset of this size."""
        presets = presets_of(self.format, self._loaded, self._structure)
        least_speed = USUAL_SPEED if self._recipe.min_speed is None else self._recipe.min_speed
        if not presets or not least_speed:
            return None
        nearest = min(presets.values(), key=lambda each: abs(packed_bytes(self.format, each, self._loaded) - room))
        return self._time(presets.get(str(self._recipe.size), nearest)) / least_speed

    def _spec(self, packed: Mapping[Layer, Scheme]) -> CheckpointSpec:
        return foreseen(self._plain, self._loaded, self._layers, packed)

    def _layer_units(self) -> list[Unit]:
        """Runtimes run a block's experts with one kernel, and some join other layers too."""
        runtime, fused = self._target.runtime, self._recipe.fused_alike
        fused = self.format.joins_layers or bool(runtime and runtime.joins_layers) if fused is None else fused
        by_projection, members = runtime and runtime.stacks_projections and not fused, dict[object, list[Layer]]()
        for layers in units_of(self._structure, {*self._layers} if fused else self._layers, fused):
            experts = experts_path(layers[0].name)
            key: object = "experts" if runtime and runtime.joins_all_experts else experts
            key = layers if not experts else (experts, layers[0].name.rpartition(".")[2]) if by_projection else key
            members.setdefault(key, []).extend(layers)
        return [self._unit(tuple(layers)) for layers in members.values()]

    def _unit(self, layers: tuple[Layer, ...]) -> Unit:
        """An override that fixes a setting for one of the layers fixes it for all."""
        recipe = self._recipe
        given = ({} if recipe.group_size == "auto" else {"group_size": recipe.group_size}) | self._fixed(layers)
        pinned = [layer for layer in layers if "bits" in given or "grid" in given]
        symmetric = given.pop("symmetric", recipe.symmetric)

        def allowed(scheme: Scheme) -> bool:
            settings = {"grid": scheme.grid, "bits": scheme.bits, "group_size": scheme.group_size or "channel"}
            in_widths = pinned or scheme.bits in (recipe.widths or [scheme.bits])
            as_asked = scheme.symmetric == symmetric or (symmetric and not scheme.kind.plain)
            return bool(given.items() <= settings.items() and in_widths and as_asked)

        common = set.intersection(
            *({*self._target.choices(layer)} for layer in {la.inputs: la for la in layers}.values())
        )
        schemes = [scheme for scheme in self._target.choices(layers[0]) if scheme in common and allowed(scheme)]
        schemes = [s for s in schemes if all(self.format.holds(self._loaded.model.config, la, s) for la in layers)]
        if not schemes and pinned:  # the plan says whether the format holds it
            fixing = [p for p, own in recipe.overrides.items() if own.keys() & {"bits", "grid"}]
            schemes = [scheme_of(self._plain, next(layer for layer in layers if covered(layer.name, fixing)))]
        if not schemes:
            remedy = "Leave out group_size, symmetric and widths." if common else "Skip it, or choose another runtime."
            names = some([layer.name for layer in layers], 1)
            raise SettingError(
                f"{self.format.name} has no such grid for the {layers[0].inputs} inputs of {names}.", remedy
            )
        return Unit(layers, schemes)

    def _fixed(self, layers: Sequence[Layer]) -> dict[str, Any]:
        """What overrides say of these layers' grid. For one layer the later wins, but no layer outvotes another."""
        fixed: dict[str, tuple[Any, str]] = {}
        for layer in layers:
            overrides = (own for pattern, own in self._recipe.overrides.items() if matches(pattern, layer.name))
            given = {key: own[key] for own in overrides for key in GRID_SETTINGS if own.get(key, "auto") != "auto"}
            for key, value in given.items():
                if (earlier := fixed.setdefault(key, (value, layer.name)))[0] != value:
                    raise SettingError(
                        f"{earlier[1]} and {layer.name} have to be stored alike, and overrides give them "
                        f"{key}={earlier[0]!r} and {key}={value!r}.",
                        "Give them the same, or choose another runtime.",
                    )
        return {key: value for key, (value, _) in fixed.items()}

    def _table_units(self) -> list[Unit]:
        model, plain, units = self._loaded.model, self._plain, []
        blocks = {layer: Scheme(8, None, True) for layer in self._layers}
        known = {*self._target.conflicts(self.format, self._spec(blocks))}

        def is_loaded(layer: Layer, scheme: Scheme) -> bool:
            return {*self._target.conflicts(self.format, self._spec({**blocks, layer: scheme}))} <= known

        for layer in table_layers(plain, model):
            bits, grid = table_settings(plain, model, layer)
            tied = model.get_output_embeddings() if layer.role == "embeddings" and stays_tied(plain, model) else None
            names = [layer.name, *(name for name, module in model.named_modules() if module is tied)]
            if any(covered(name, plain.skip) or not is_plain(model.get_submodule(name)) for name in names):
                continue
            schemes: list[Any] = [s for s in self._target.choices(layer) if not s.kind.plain]
            if not schemes and not self.format.packs_tables:
                schemes = [table_scheme(plain, layer, width) for width in self._target.widths(self.format)]
                # Each may take a trial in the runtime, so the widest goes first.
                schemes = [s for s in schemes if is_loaded(layer, s)] if is_loaded(layer, schemes[-1]) else []
            if bits:
                fitting = [s for s in schemes if s.bits == bits and s.grid == (grid or s.grid)]
                units.append(Unit((layer,), fitting or [table_scheme(plain, layer, bits, grid)]))
            elif schemes:
                units.append(Unit((layer,), schemes if self.format.packs_tables else [*schemes, None]))
        return units

    def _too_small(self) -> SettingError:
        ceiling, recipe = self.ceiling, self._recipe
        where = self._target.runtime.title if self._target.runtime else self.format.name
        asked = f"memory is {ceiling.origin}" if recipe.memory else f"size is {size(ceiling.bytes)}"
        other = ", or shorten the context" if recipe.memory else ""
        other += ", or skip and pin fewer layers" if recipe.skip or recipe.overrides or recipe.widths else ""
        return SettingError(
            f"{asked}, and the smallest possible for {where} is {_rounded_up(self.smallest)}.",
            f"Give {_rounded_up(self.smallest + ceiling.reserved).replace(' ', '')} or more{other}.",
        )


def _settings(scheme: Scheme) -> dict[str, Any]:
    """What a recipe has to say to get it."""
    own = {"bits": scheme.bits, "group_size": scheme.group_size or "channel", "symmetric": scheme.symmetric}
    return {"grid": scheme.grid} | ({} if scheme.kind.group_size else own)


def _rounded_up(count: int) -> str:
    """To three or four digits, so that it is enough when it is typed back in."""
    unit, scale = next(pair for pair in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3), ("B", 1)) if count >= pair[1])
    digits = 2 if count < 10 * scale else 1
    return f"{math.ceil(count * 10**digits / scale) / 10**digits:g} {unit}"
