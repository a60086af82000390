"""The families that our decoders know, and what of their attention a check on a few tokens would not show."""

import sys
from typing import Any

from transformers import PreTrainedModel

# Their blocks are made of RMS norms, attention with rope, and gated MLPs or experts, which is all that the CPU's
# fused step can do.
FUSED = frozenset(
    {"llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "gemma3", "phi3", "smollm3", "granite"}
    | {"olmo2", "mixtral", "qwen2_moe", "qwen3_moe", "granitemoe", "olmoe"}
)
# Their attention is causal, perhaps within a window, and goes through transformers' `AttentionInterface`.
BATCHED = FUSED | {"gpt2", "gpt_neox", "phi", "starcoder2", "cohere"}


def windows_of(model: PreTrainedModel) -> list[int | None]:
    """For each block, how many tokens it can see, its own included. None is all of them."""
    config = model.config.get_text_config()
    window = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [window if kind == "sliding_attention" else None for kind in kinds]


def attention_cap(model: PreTrainedModel) -> float | None:
    """Gemma 2 squeezes its scores by tanh. transformers leaves that out under sdpa, and so do we."""
    config = model.config
    applied = config.model_type == "gemma2" and config._attn_implementation != "sdpa"
    return config.attn_logit_softcapping if applied else None


def fixed_rope_length(model: PreTrainedModel) -> int:
    """Up to this many tokens, a position's rope does not depend on the length of the text."""
    config = model.config.get_text_config()
    parameters: dict[str, Any] = getattr(config, "rope_parameters", None) or {}
    lengths = [sys.maxsize]
    for rope in [each for each in parameters.values() if isinstance(each, dict)] or [parameters]:
        if rope.get("rope_type") == "longrope":
            lengths.append(rope["original_max_position_embeddings"])
        elif rope.get("rope_type") == "dynamic":
            lengths.append(config.max_position_embeddings)
    return min(lengths)
