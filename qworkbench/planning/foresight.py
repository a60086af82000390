"""The checkpoint that a recipe would make, for formats and runtimes to judge before any work."""

from dataclasses import replace

from qworkbench.formats.common.spec import CheckpointSpec, Contents, float_layers
from qworkbench.grids.common.activations import Rounding
from qworkbench.grids.common.options import RoundingOptions, rounding_options
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.structure.blocks import Layer
from qworkbench.planning.embeddings import stays_tied
from qworkbench.planning.resolve import settings_of
from qworkbench.recipe.recipe import Recipe


def foreseen(recipe: Recipe, loaded: LoadedModel, kept: list[Layer], packed: Contents) -> CheckpointSpec:
    """Its roundings are stand-ins, which say only whether each is a plain one, and whether it is static."""
    names, roundings = {layer.name for layer in packed}, {}
    for layer in kept if recipe.input_roundings else ():
        own = settings_of(recipe, layer)
        if own["activations"]:
            options = rounding_options("activations", own["activations"])
            plain = options == RoundingOptions(options.kind)
            peak = 1.0 if own["static_activations"] else None
            roundings[layer.name] = Rounding(options.kind if plain else own["activations"], peak=peak)
    extras = [words for words in recipe.simulations if "activations" not in words]
    floats = [name for name in float_layers(loaded.model) if name not in names]
    if recipe.scatters:
        packed = {layer: replace(s, scattered=bool(s.group_size) and not layer.role) for layer, s in packed.items()}
    model, tied = loaded.model, stays_tied(recipe, loaded.model)
    return CheckpointSpec(
        model.config, loaded.tokenizer, packed, floats, roundings, extras, type(model), loaded.stored_dtype, tied
    )
