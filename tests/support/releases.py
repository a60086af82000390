"""A tiny model of each family that people release today, with the parts that set it apart."""

import copy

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
    "gemma3_text": {**SLIDING, "query_pre_attn_scalar": 32},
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
SHARING_KEYS = {
    "gemma3n_text": {**PER_LAYER_INPUTS, "laurel_rank": 32, "activation_sparsity_pattern": [0.0] * 4},
    "gemma4_text": {**PER_LAYER_INPUTS, "global_head_dim": 64},
}
LISTED = sorted(RELEASES | SHARING_KEYS)

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 32}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 32}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.3, "logits_scaling": 2.0}
IN_GROUPS = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5}


def by_kind(full, sliding_theta=100.0):
    return {"full_attention": full, "sliding_attention": {"rope_type": "default", "rope_theta": sliding_theta}}


# What the family's releases have, and llama.cpp therefore expects; and settings that are idle at their defaults.
AS_RELEASED = {
    "mistral": {"sliding_window": None},
    "ministral3": {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5}},
    "qwen3_moe": {"norm_topk_prob": True},
    "gemma2": {"query_pre_attn_scalar": 32, "sliding_window": 16, "attn_logit_softcapping": 3.0},
    "gemma3_text": {"rope_parameters": by_kind({"rope_type": "linear", "rope_theta": 1e4, "factor": 8.0})},
    "gemma3n_text": {
        **{"hidden_size_per_layer_input": 256, "laurel_rank": 64, "num_kv_shared_layers": 0},
        "activation_sparsity_pattern": [0.95] * 4,
    },
    "gemma4_text": {"use_double_wide_mlp": True, "final_logit_softcapping": 8.0},
    "smollm3": {"num_hidden_layers": 4},
    "granite": GRANITE,
    "granitemoehybrid": GRANITE | {"mamba_n_groups": 2},
    "olmo3": {"rope_parameters": by_kind(YARN, 1e4)},
    "deepseek_v3": IN_GROUPS | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "glm4_moe": {"attention_bias": True, "use_qk_norm": True},
    "nemotron_h": {"num_hidden_layers": 3, "layers_block_type": ["mamba", "attention", "moe"], "n_groups": 2},
    "llama4_text": {"num_hidden_layers": 4, "interleave_moe_layer_step": 2},
    "mamba2": {"n_groups": 2},
}


def release_model(family, **config):
    return tiny_model(family, **SIZES | (RELEASES | SHARING_KEYS).get(family, {}) | copy.deepcopy(config))


@torch.no_grad()
def sensitive_model(family, **config):
    """Every tensor matters to its predictions, which are neither flat nor certain, so that any misreading shows."""
    model, generator = release_model(family, **AS_RELEASED.get(family, {}) | config), torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor.dim() > 1:
            tensor.copy_(noise * (0.5 if "conv" in name and tensor.dim() == 3 else tensor.shape[-1] ** -0.5))
        elif name.endswith(("dt_bias", "A_log")):
            tensor.copy_(noise - 1)
        elif name.endswith(("e_score_correction_bias", "layer_scalar")):
            tensor += 0.1 * noise
        elif name.endswith("correct_output_scale"):
            tensor += 1
        elif name.endswith("q_norm.weight") and family in SHARING_KEYS:  # they leave their scores unscaled
            tensor *= 0.25
    return model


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
