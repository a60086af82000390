"""What llama.cpp's layout asks of a recipe: one type for a stack of experts, and blocks that can be moved whole."""

from dataclasses import replace

from transformers import PreTrainedConfig

from qworkbench.core.errors import some
from qworkbench.formats.common.spec import CheckpointSpec
from qworkbench.formats.gguf.blocks import block_grid
from qworkbench.formats.gguf.families import FAMILIES
from qworkbench.formats.gguf.layout import LATENT, tiled_values
from qworkbench.grids import GRIDS, Scheme
from qworkbench.models.structure.blocks import Layer
from qworkbench.models.structure.experts import experts_path
from qworkbench.recipe.recipe import Recipe


def layer_conflicts(spec: CheckpointSpec) -> list[str]:
    conflicts, grids = [], dict[str, set[str | None]]()
    stored = {layer.name: block_grid(scheme) for layer, scheme in spec.layers.items()} | dict.fromkeys(spec.floats)
    for name, grid in stored.items():
        if path := experts_path(name):
            grids.setdefault(f"{path}.*.{name.rpartition('.')[2]}", set()).add(grid)
    if mixed := [stack for stack, own in grids.items() if len(own) > 1]:
        conflicts.append(
            f"gguf stacks a block's experts in one tensor of one type, and {some(mixed, 1)} are not all alike. "
            "Override or skip all of a block's experts together."
        )
    if any(layer.name.endswith(LATENT) for layer in spec.layers):
        conflicts.append(f"gguf holds {LATENT} only in float, since llama.cpp transposes it. Use skip={LATENT!r}.")
    if names := [
        layer.name for layer, scheme in spec.layers.items() if not moves_in_blocks(spec.config, layer, scheme)
    ]:
        conflicts.append(
            f"llama.cpp wants the heads that {some(names, 1)} reads in another order, which would break up its blocks. "
            "Give it blocks of 32: overrides={'linear_attn.out_proj': {'grid': 'q5_0'}}."
        )
    return conflicts


def moves_in_blocks(config: PreTrainedConfig, layer: Layer, scheme: Scheme) -> bool:
    """Whether the columns that llama.cpp has in another order, if there are any, are whole blocks."""
    if not layer.name.endswith("linear_attn.out_proj") or not (grid := block_grid(scheme)):
        return True
    text = config.get_text_config()
    if not any(family.name == text.model_type for family in FAMILIES) or tiled_values(text) is None:
        return True
    return text.linear_value_head_dim % GRIDS[grid].block == 0


def with_float_latents(recipe: Recipe, config: PreTrainedConfig) -> Recipe:
    if not hasattr(config.get_text_config(), "kv_lora_rank") or LATENT in recipe.skip:
        return recipe
    return replace(recipe, skip=(*recipe.skip, LATENT))
