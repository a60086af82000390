"""Other tools pad or pass over what their settings do not fit. We take the nearest recipe that fits, and say so."""

import warnings
from dataclasses import replace

from qworkbench.core.errors import QWorkbenchWarning, some, warn
from qworkbench.core.progress import OnProgress
from qworkbench.grids import GRIDS
from qworkbench.models.structure.patterns import covered
from qworkbench.planning.embeddings import embedding_conflicts
from qworkbench.planning.resolve import kept_layers
from qworkbench.planning.suggestions import in_whole_blocks
from qworkbench.recipe import Recipe
from qworkbench.study import Study
from qworkbench.study.variant import Variant

SMALLEST_GROUP = 16


def fitted(study: Study, recipe: Recipe) -> Recipe:
    """A group is only ever made smaller, so it is never coarser than was asked. Any other conflict is left."""
    structure, name, notices = study.structure, study.summary.name, []
    if left := [layer for layer in structure.unsupported if not covered(layer, recipe.skip)]:
        notices.append(f"These parts of {name} are not plain linear layers, and stay in float: {some(left)}.")
        recipe = replace(recipe, skip=(*recipe.skip, *left))
    if recipe.head_bits and embedding_conflicts(recipe, study.model):
        if embedding_conflicts(replace(recipe, skip=()), study.model):  # or else the user has skipped it
            notices.append(f"The head of {name} is not a plain layer, so it stays in float.")
        recipe = replace(recipe, head_bits=None)
    if isinstance(asked := recipe.group_size, int):
        widths = {layer.inputs for layer in kept_layers(recipe, structure)}
        halvings = (asked >> n for n in range(asked.bit_length()) if asked >> n >= SMALLEST_GROUP)
        group = next((size for size in halvings if all(width % size == 0 for width in widths)), asked)
        if group != asked:
            notices.append(f"Groups of {asked} do not divide the layers of {name}, so groups of {group} are used.")
            recipe = replace(recipe, group_size=group)
    if (whole := in_whole_blocks(recipe, structure)) != recipe:
        narrow, other = some([*whole.overrides]), GRIDS[recipe.grid].fallback
        notices.append(f"The blocks of {recipe.grid} do not divide {narrow} in {name}, so those are in {other}.")
        recipe = whole
    warn(notices)
    return recipe


def rounded_at_load(study: Study, recipe: Recipe, progress: OnProgress | None = None) -> Variant:
    """The plan's notices are about saving, which may never happen, and a save repeats them."""
    recipe = fitted(study, recipe)
    with warnings.catch_warnings(action="ignore", category=QWorkbenchWarning):
        job = study.start(recipe)
    return job.run(progress=progress)
