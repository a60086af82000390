"""Which of the embeddings and the head a recipe quantizes, and on what grid."""

from transformers import PreTrainedModel

from qworkbench.formats.common.spec import Contents
from qworkbench.grids import GRIDS
from qworkbench.grids.common.scheme import Scheme
from qworkbench.layers.embeddings import is_plain, is_tied, name_of
from qworkbench.models.linear import weight_of
from qworkbench.models.structure.blocks import Layer
from qworkbench.models.structure.patterns import covered
from qworkbench.planning.resolve import AUTO_GROUPS
from qworkbench.recipe.recipe import Recipe


def stays_tied(recipe: Recipe, model: PreTrainedModel) -> bool:
    return is_tied(model) and not recipe.stack.rotation


def planned_embeddings(recipe: Recipe, model: PreTrainedModel) -> Contents:
    """The embeddings and `lm_head`, if quantized. A tied pair is one matrix, which goes by the embeddings' name."""
    widths = {"embeddings": recipe.embedding_bits, "head": recipe.head_bits}
    if stays_tied(recipe, model):
        widths = {"embeddings": recipe.embedding_bits or recipe.head_bits}
    by_role = {}
    for role, bits in widths.items():
        module = model.get_output_embeddings() if role == "head" else model.get_input_embeddings()
        if bits and module is not None:
            name, (outputs, inputs) = name_of(model, module), weight_of(module).shape
            sizes = (size for size in (recipe.group_size, *AUTO_GROUPS) if isinstance(size, int) and inputs % size == 0)
            by_role[Layer(name, name, outputs, inputs, conv1d=False, role=role)] = _gguf_scheme(
                recipe, bits, inputs
            ) or Scheme(bits, next(sizes, None), True)
    return by_role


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
