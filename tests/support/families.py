"""A tiny config for each family that is promised, with whatever sets it apart switched on."""

from tests.support.tiny import tiny_model

SLIDING = {"sliding_window": 8, "head_dim": 16}
LLAMA_3_ROPE = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 32}
FAMILIES = {
    "llama": {},
    "llama3": {"rope_parameters": {**LLAMA_3_ROPE, "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    "mistral": {"sliding_window": 8},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "mlp_only_layers": [0]},
    "mixtral": {"num_local_experts": 4},
    "gemma2": {**SLIDING, "final_logit_softcapping": 2.0},
    "gemma3_text": {**SLIDING, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {},
    "olmo2": {},
    "gpt2": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 128, "word_embed_proj_dim": 64},
    "qwen3_5_text": {
        **{"layer_types": ["linear_attention", "full_attention"], "head_dim": 32},
        **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
        **{"linear_key_head_dim": 16, "linear_value_head_dim": 16},
    },
}


def family_model(family, **config):
    return tiny_model("llama" if family == "llama3" else family, **FAMILIES.get(family, {}) | config)
