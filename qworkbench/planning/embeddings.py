"""Which of the embeddings and the head a recipe quantizes, and on what grid."""

from transformers import PreTrainedModel

from qworkbench.formats.common.spec import Contents
from qworkbench.grids import GRIDS
from qworkbench.grids.common.scheme import Scheme
from qworkbench.layers.embeddings import is_plain, is_tied, name_of
from qworkbench.layers.packed_linear import shape_of
from qworkbench.models.structure.blocks import Layer
from qworkbench.models.structure.patterns import covered
from qworkbench.planning.resolve import AUTO_GROUPS
from qworkbench.recipe.recipe import Recipe


def stays_tied(recipe: Recipe, model: PreTrainedModel) -> bool:
    return is_tied(model) and not recipe.stack.rotation


def planned_embeddings(recipe: Recipe, model: PreTrainedModel) -> Contents:
    """The embeddings and `lm_head`, if quantized. A tied pair is one matrix, which goes by the embeddings' name."""
    if not (recipe.head_bits or recipe.embedding_bits):
        return {}
    wanted = {layer: table_settings(recipe, model, layer) for layer in table_layers(recipe, model)}
    return {layer: table_scheme(recipe, layer, bits, grid) for layer, (bits, grid) in wanted.items() if bits}


def table_layers(recipe: Recipe, model: PreTrainedModel) -> list[Layer]:
    """The embeddings, and the head unless it is the same matrix."""
    modules = {"embeddings": model.get_input_embeddings(), "head": model.get_output_embeddings()}
    return [
        Layer(name := name_of(model, module), name, shape_of(module)[0], shape_of(module)[1], False, role)
        for role, module in modules.items()
        if module is not None and not (role == "head" and stays_tied(recipe, model))
    ]


def table_settings(recipe: Recipe, model: PreTrainedModel, layer: Layer) -> tuple[int | None, str | None]:
    """Its bits and its grid, as far as the recipe gives them."""
    head, embeddings = (recipe.head_bits, recipe.head_grid), (recipe.embedding_bits, recipe.embedding_grid)
    if stays_tied(recipe, model):
        return embeddings[0] or head[0], embeddings[1] or head[1]
    return head if layer.role == "head" else embeddings


def table_scheme(recipe: Recipe, layer: Layer, bits: int, grid: str | None = None) -> Scheme:
    if grid:
        return Scheme.of_grid(grid)
    sizes = (size for size in (recipe.group_size, *AUTO_GROUPS) if isinstance(size, int) and layer.inputs % size == 0)
    return _gguf_scheme(recipe, bits, layer.inputs) or Scheme(bits, next(sizes, None), True)


def _gguf_scheme(recipe: Recipe, bits: int, inputs: int) -> Scheme | None:
    """Beside blocks on one of GGUF's grids, the embeddings and `lm_head` go on one too."""
    own = GRIDS[recipe.grid]
    others = sorted((grid for grid in GRIDS.values() if grid.gguf and grid.integer), key=lambda grid: grid.gguf or ())
    fitting = (grid.name for grid in (own, *others) if own.gguf and grid.bits == bits and inputs % grid.block == 0)
    return next(map(Scheme.of_grid, fitting), None)


def embedding_conflicts(recipe: Recipe, model: PreTrainedModel) -> list[str]:
    conflicts, tied = [], stays_tied(recipe, model)
    if tied and recipe.head_bits and recipe.embedding_bits and recipe.head_bits != recipe.embedding_bits:
        conflicts.append("This model's head and embeddings are one matrix, with one width. Set only head_bits.")
    elif tied and recipe.head_grid and recipe.embedding_grid and recipe.head_grid != recipe.embedding_grid:
        conflicts.append("This model's head and embeddings are one matrix, on one grid. Set only head_grid.")
    for layer, scheme in planned_embeddings(recipe, model).items():
        if layer.inputs % scheme.kind.block:
            conflicts.append(
                f"{scheme.grid!r} needs rows in multiples of {scheme.kind.block}, and those of {layer.name} have "
                f"{layer.inputs} weights. Give it another grid."
            )
    for setting, module in (
        ("embedding_bits", model.get_input_embeddings()),
        ("head_bits", model.get_output_embeddings()),
    ):
        wanted = (recipe.head_bits or recipe.embedding_bits) if tied else getattr(recipe, setting)
        if wanted and module is not None and covered(name := name_of(model, module), recipe.skip):
            conflicts.append(f"The recipe both skips {name} and gives it a width. Leave one out.")
        if wanted and not is_plain(module):
            conflicts.append(
                f"This model's {type(module).__name__} does more than a plain layer, so it cannot be quantized. "
                f"Leave out {'head_bits and embedding_bits' if tied else setting}."
            )
    return conflicts
