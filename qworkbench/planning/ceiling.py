"""How many bytes the weight files may take: from a size, the name of a preset, or an amount of memory."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from qworkbench.core.display import size
from qworkbench.core.errors import SettingError, byte_count
from qworkbench.formats.common.format import FORMATS, Format
from qworkbench.formats.common.spec import Contents
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.structure.blocks import Structure
from qworkbench.planning.embeddings import table_layers
from qworkbench.planning.foresight import foreseen
from qworkbench.recipe import Recipe
from qworkbench.recipe.presets import PRESETS

USUAL_CONTEXT = 4096
CACHE_BYTES = 2  # runtimes keep keys and values in 16 bits
# A runtime reads a prompt so many tokens at a time. For each it holds float32 logits, and a few of its widest inputs.
BATCH_TOKENS, WIDE_INPUTS = 512, 4


@dataclass(frozen=True)
class Ceiling:
    """`bytes` for the weight files, and `reserved` for what else a memory has to hold. `origin` says so in words."""

    bytes: int
    origin: str = ""
    reserved: int = 0

    def __str__(self) -> str:
        return f"{size(self.bytes)} of weight files{self.origin and ': '}{self.origin}"


def ceiling_of(recipe: Recipe, loaded: LoadedModel, structure: Structure) -> Ceiling:
    if recipe.memory:
        context = recipe.context or loaded.window_length(USUAL_CONTEXT)
        if context > (loaded.context or context):
            raise SettingError(
                f"context is {context:,}, and {loaded.name} reads at most {loaded.context:,} tokens.", "Give no more."
            )
        memory, cache = byte_count("memory", recipe.memory), cache_bytes(loaded.model.config.get_text_config(), context)
        work = 4 * min(context, BATCH_TOKENS) * (loaded.vocabulary + WIDE_INPUTS * structure.widest_input)
        origin = (
            f"{size(memory)}, less {size(cache)} for the KV cache of {context:,} tokens and {size(work)} to work in"
        )
        return Ceiling(memory - cache - work, origin, cache + work)
    if recipe.size in PRESETS:
        return Ceiling(preset_bytes(str(recipe.size), loaded, structure), f"the size of llama-quantize's {recipe.size}")
    return Ceiling(byte_count("size", recipe.size))


def preset_bytes(preset: str, loaded: LoadedModel, structure: Structure) -> int:
    for format in FORMATS.values():
        if contents := presets_of(format, loaded, structure).get(preset):
            spec = foreseen(Recipe(), loaded, [], contents)
            return format.other_bytes(loaded, spec) + packed_bytes(format, contents, loaded)
    raise SettingError(f"The size of llama-quantize's {preset} is not known for this model.", "Give one such as '4GB'.")


def presets_of(format: Format, loaded: LoadedModel, structure: Structure) -> Mapping[str, Contents]:
    return format.presets(loaded, [*structure.layers.values(), *table_layers(Recipe(), loaded.model)])


def packed_bytes(format: Format, contents: Contents, loaded: LoadedModel) -> int:
    return sum(format.layer_bytes(layer, scheme, loaded.stored_dtype) for layer, scheme in contents.items())


def cache_bytes(config: Any, context: int) -> int:
    """Of one sequence. A block with a sliding window keeps only that, and one with no attention keeps no tokens."""
    window = min(context, (getattr(config, "sliding_window", None) or context) + BATCH_TOKENS)
    kept = {"sliding_attention": window, **dict.fromkeys(("linear_attention", "mamba", "conv", "mlp", "moe"), 0)}
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    kinds = kinds[: len(kinds) - getattr(config, "num_kv_shared_layers", 0)]
    own = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config] * len(kinds)
    return CACHE_BYTES * sum(_cached_per_token(own[i]) * kept.get(kind, context) for i, kind in enumerate(kinds))


def _cached_per_token(config: Any) -> int:
    if latent := getattr(config, "kv_lora_rank", None):
        return latent + config.qk_rope_head_dim
    heads = getattr(config, "num_attention_heads", 0)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // max(heads, 1)
    return 2 * (getattr(config, "num_key_value_heads", None) or heads) * head_size
