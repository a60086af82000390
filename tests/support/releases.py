"""A tiny model of each family that people release today, with the parts that set it apart."""

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support.tiny import tiny_model

SIZES = {"hidden_size": 128, "intermediate_size": 256}
SLIDING = {"head_dim": 32, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16}
ROUTED = {"moe_intermediate_size": 128, "num_experts_per_tok": 2}
GROUPED = {**ROUTED, "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
LINEAR_ATTENTION = {
    **{"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]},
    **{"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
}
SHARED_EXPERT = {**ROUTED, "num_experts": 4, "shared_expert_intermediate_size": 128}
RELEASES = {
    **{name: {} for name in ("llama", "qwen2", "gpt_neox", "phi3", "smollm3", "granite")},
    **{name: {"head_dim": 32} for name in ("gemma2", "mistral", "ministral3", "qwen3")},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {**ROUTED, "num_experts": 4},
    "qwen3_next": LINEAR_ATTENTION | SHARED_EXPERT,
    "qwen3_5_text": LINEAR_ATTENTION,
    "qwen3_5_moe_text": LINEAR_ATTENTION | SHARED_EXPERT,
    "gemma3_text": SLIDING,
    "olmo3": SLIDING,
    "granitemoehybrid": {
        **{"layer_types": ["mamba", "attention"], "num_local_experts": 4, "shared_intermediate_size": 128},
        **{"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 16},
    },
    "gpt_oss": {**SLIDING, "num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": {
        **{**GROUPED, "num_key_value_heads": 4, "kv_lora_rank": 128, "q_lora_rank": 128},
        **{"qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 32},
    },
    "glm4_moe": {**GROUPED, "head_dim": 32},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "nemotron_h": {
        **{**ROUTED, "head_dim": 32, "num_hidden_layers": 4, "layers_block_type": ["mamba", "attention", "mlp", "moe"]},
        **{"n_routed_experts": 4, "moe_shared_expert_intermediate_size": 128},
        **{"mamba_num_heads": 8, "mamba_head_dim": 32, "ssm_state_size": 16, "n_groups": 1, "chunk_size": 16},
    },
    "llama4_text": {"head_dim": 32, "num_local_experts": 4, "intermediate_size_mlp": 256},
    "mamba2": {"num_heads": 8, "head_dim": 32, "state_size": 16, "n_groups": 1, "chunk_size": 16},
}
PER_LAYER_INPUTS = {
    **{**SLIDING, "layer_types": SLIDING["layer_types"] * 2, "num_hidden_layers": 4, "num_kv_shared_layers": 2},
    **{"vocab_size_per_layer_input": 512, "hidden_size_per_layer_input": 32},
}
NOT_QUANTIZED_YET = {
    "gemma3n_text": {**PER_LAYER_INPUTS, "laurel_rank": 32, "activation_sparsity_pattern": [0.0] * 4},
    "gemma4_text": {**PER_LAYER_INPUTS, "global_head_dim": 64},
}


def release_model(family, **config):
    return tiny_model(family, **SIZES | (RELEASES | NOT_QUANTIZED_YET)[family] | config)


def vision_model(family):
    """Gemma 3 or Qwen3.5, with a vision tower."""
    text = release_model(f"{family}_text").config.to_dict()
    tower = {"hidden_size": 32, "intermediate_size": 64, "patch_size": 4}
    settings = {"tie_word_embeddings": text["tie_word_embeddings"]}
    if family == "gemma3":
        tower |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16}
        settings |= {"mm_tokens_per_image": 4}
    else:
        tower |= {"depth": 1, "num_heads": 2, "out_hidden_size": 128, "num_position_embeddings": 16}
    config = AutoConfig.for_model(family, text_config=text, vision_config=tower, **settings)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return AutoModelForImageTextToText.from_config(config).eval()
