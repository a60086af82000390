"""A rough count of the memory that a job needs, besides the original and the packed layers."""

from dataclasses import dataclass

from qworkbench.models.loaded import LoadedModel
from qworkbench.models.structure import Structure
from qworkbench.pipeline.guidance import mixed_linearly
from qworkbench.pipeline.store import holding_dtype
from qworkbench.recipe import Recipe


@dataclass(frozen=True)
class Amount:
    """How much calibration there is: its tokens in all, and those of its longest window."""

    tokens: int
    longest: int


def working_memory(recipe: Recipe, loaded: LoadedModel, structure: Structure, amount: Amount) -> int:
    """Only one block is worked on at a time, so depth comes into it only for a backward pass."""
    stages = [stage for block in structure.blocks for stage in block.stages]
    weights = max((sum(layer.outputs * layer.inputs for layer in stage.layers) for stage in stages), default=0)
    block = max(sum(layer.outputs * layer.inputs for layer in block.layers) for block in structure.blocks)
    float32_copies = 8 * weights + block * (3 * recipe._transforms + 12 * ("tuning" in recipe._stack))
    if recipe._stack["solver"] == "float":
        float32_copies += block * len(structure.blocks) * loaded.model.dtype.itemsize // 4
    if "rotation" in recipe._stack:  # the embeddings and the head, before and after
        float32_copies += 4 * loaded.model.get_input_embeddings().weight.numel()
    if not recipe._calibrated:
        return 4 * float32_copies
    float32_copies += 6 * structure.widest_input**2
    # The stream, the attention's output and one wide input; and the original's side for a corrected target.
    per_token = structure.width * (5 if recipe._corrects else 3) + structure.widest_input
    held = amount.tokens * per_token * holding_dtype(loaded.model.dtype, loaded.stored_dtype).itemsize
    guidance = _guidance(loaded, structure, amount.longest) if recipe._stack["solver"] == "guided" else 0
    return 4 * float32_copies + held + guidance


def remedy(recipe: Recipe) -> str:
    own = "lower own_tokens, " if recipe.own_tokens else ""
    return f"Calibrate on fewer or shorter samples, {own}remove variants, or use method='rtn'."


def _guidance(loaded: LoadedModel, structure: Structure, window: int) -> int:
    """Every layer's curvature, and what one window's backward pass holds on to."""
    curvatures = 4 * sum(structure.layers[name].outputs ** 2 for name in mixed_linearly(structure))
    outputs = sum(layer.outputs for layer in structure.layers.values())
    return curvatures + window * (2 * outputs + 3 * loaded.vocabulary) * loaded.model.dtype.itemsize
