"""Tiny models for GGUF: one of each family, and one for each other layout or kind of rope."""

import qworkbench as qw
from tests.support.releases import GRANITE, LISTED, LONG_ROPE, YARN, sensitive_model
from tests.support.tiny import tiny_tokenizer

LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FACTORS = {name: [1.0 + index for index in range(16)] for name in ("long_factor", "short_factor")}
ONE_SHARED = ["sliding_attention", "full_attention"] * 11
OTHERS = {
    "llama-yarn": ("llama", {"rope_parameters": YARN | {"attention_factor": 1.5}}),
    "llama-llama3": ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}}),
    "llama-longrope": ("llama", {"rope_parameters": LONG_ROPE | FACTORS}),
    "qwen2-yarn": ("qwen2", {"rope_parameters": YARN}),
    "phi3-longrope": (
        "phi3",
        {
            "original_max_position_embeddings": 32,
            "rope_parameters": LONG_ROPE
            | {"partial_rotary_factor": 0.5, "short_factor": [1.0] * 8, "long_factor": FACTORS["long_factor"][::2]},
        },
    ),
    "gpt_neox-in-turn": ("gpt_neox", {"use_parallel_residual": False}),
    "deepseek_v3-whole-queries": ("deepseek_v3", {"q_lora_rank": None}),
    "gemma3n_text-sharing": (
        "gemma3n_text",
        {
            **{"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 22, "layer_types": ONE_SHARED},
            **{"num_kv_shared_layers": 2, "activation_sparsity_pattern": [0.95] * 10 + [0.0] * 12},
        },
    ),
    "gemma4_text-experts": (
        "gemma4_text",
        {
            **{"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
            **{"attention_k_eq_v": True, "num_global_key_value_heads": 1, "final_logit_softcapping": None},
            **{"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0},
        },
    ),
    "granitemoehybrid-dense": ("granitemoehybrid", {"num_local_experts": 0, "num_experts_per_tok": 0}),
    "granitemoehybrid-attention": (
        "granitemoehybrid",
        GRANITE | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope", "num_local_experts": 0},
    ),
    "nemotron_h-dense": ("nemotron_h", {"layers_block_type": ["mamba", "attention", "mlp"]}),
    "nemotron_h-latent": ("nemotron_h", {"moe_latent_size": 64}),
}
CASES = {name: (name, {}) for name in (*LISTED, "gpt2")} | OTHERS


def study_for(case, **more):
    family, config = CASES[case]
    return qw.Study(sensitive_model(family, **config | more), tokenizer=tiny_tokenizer(), device="cpu")
