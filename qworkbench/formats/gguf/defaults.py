"""What GGUF does to a model unasked: its own grids for plain integers, and 8 bits for the embeddings and the head."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedModel

from qworkbench.core.errors import SettingError
from qworkbench.formats.gguf.blocks import integers_grid
from qworkbench.grids import GRIDS
from qworkbench.grids.common.qparams import QuantizedWeight, min_max_qparams
from qworkbench.grids.common.scheme import Scheme
from qworkbench.kernels.tiles import EXPANDED_AT_ONCE
from qworkbench.layers.embeddings import (
    HalfHead,
    Head,
    Lookup,
    PackedHead,
    install_embeddings,
    is_plain,
    is_tied,
    name_of,
    restore_embeddings,
)
from qworkbench.layers.packed_linear import packed_layers
from qworkbench.models.linear import weight_of
from qworkbench.models.loaded import LoadedModel, shared_copy
from qworkbench.models.structure.patterns import covered
from qworkbench.recipe.recipe import Recipe

EMBEDDING_GRID = "q8_0"


def on_gguf_grids(recipe: Recipe) -> Recipe:
    """GGUF's own grids in place of plain integers, if it has one for each width. They cost no more, and are finer."""

    def moved(own: Mapping[str, Any]) -> dict[str, Any] | None:
        layer = recipe.layer_settings([own])
        kind = GRIDS[layer["grid"]]
        grid = integers_grid(layer["bits"], layer["symmetric"]) if kind.plain else kind.gguf and kind.name
        return (
            {key: own[key] for key in own.keys() - {"bits", "symmetric", "group_size"}} | {"grid": grid}
            if grid
            else None
        )

    own, overrides = moved({}), {pattern: moved(own) for pattern, own in recipe.overrides.items()}
    if own is None or None in overrides.values() or not recipe.stack.solver.rounds:
        return recipe
    changes: dict[str, Any] = {"bits": None, "symmetric": None, "group_size": "auto", "overrides": overrides}
    with suppress(SettingError):  # those grids have no room for a budget, HQQ or grid options
        return replace(recipe, **changes, **own)
    return recipe


def with_gguf_embeddings(recipe: Recipe, model: PreTrainedModel) -> Recipe:
    """GGUF's default: 8 bits for the embeddings and the head, unless the recipe skips them or gives a width."""
    if not recipe.stack.solver.rounds:
        return recipe
    by_role, tied = float_embeddings(model, recipe), is_tied(model) and not recipe.stack.rotation
    if tied and (recipe.head_bits or recipe.embedding_bits):
        return recipe
    head = "head" in by_role or (bool(by_role) and is_tied(model) and not tied)  # a rotation unties them
    return replace(
        recipe,
        embedding_bits=recipe.embedding_bits or (8 if "embeddings" in by_role else None),
        head_bits=recipe.head_bits or (8 if head else None),
    )


def float_embeddings(model: PreTrainedModel, recipe: Recipe | None) -> list[str]:
    """Which of the embeddings and the head are floats that GGUF's default applies to. A tied pair is the first."""
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    by_role = {"embeddings": [embeddings, head]} if is_tied(model) else {"embeddings": [embeddings], "head": [head]}

    def is_float(module: Any) -> bool:
        module = module.table if isinstance(module, Lookup) else module
        return isinstance(module, HalfHead) or is_plain(module)

    skip = recipe.skip if recipe else ()
    return [
        name
        for name, modules in by_role.items()
        if all(is_float(module) and not covered(name_of(model, module), skip) for module in modules)
        and getattr(model.config.get_text_config(), "hidden_size", 1) % 32 == 0
    ]


def with_packed_embeddings(loaded: LoadedModel, recipe: Recipe | None) -> LoadedModel:
    """A copy whose float embeddings and head are rounded to Q8_0. A model with no packed layers is left as it is."""
    if not packed_layers(loaded.model) or not (by_role := float_embeddings(loaded.model, recipe)):
        return loaded
    model, tied = shared_copy(loaded.model), is_tied(loaded.model)
    restore_embeddings(model, loaded.stored_dtype, HalfHead)
    tables: dict[str, Head] = {}
    for role in by_role:
        W = weight_of(model.get_output_embeddings() if role == "head" else model.get_input_embeddings())
        parts = (part.float() for part in W.split(max(1, EXPANDED_AT_ONCE // W.shape[1])))
        rounded = [min_max_qparams(part, Scheme.of_grid(EMBEDDING_GRID), torch.float16).round(part) for part in parts]
        tables[role] = PackedHead(QuantizedWeight.stacked(rounded), None)
    install_embeddings(model, tables.get("embeddings"), tables.get("embeddings" if tied else "head"))
    return replace(loaded, model=model)
