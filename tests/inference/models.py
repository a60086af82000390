"""A tiny model of each family that a decoder knows, with whatever sets it apart switched on."""

import torch
from transformers import AutoModelForImageTextToText, Gemma3Config

from tests.support.families import FAMILIES, SLIDING
from tests.support.tiny import tiny_model

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64, "num_experts": 5}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.1, "logits_scaling": 2.0}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 6, "long_factor": [4.0] * 6}
MODELS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama3": ("llama", {"vocab_size": 517, "num_key_value_heads": 4, **FAMILIES["llama3"]}),
    "mistral": ("mistral", {"sliding_window": 8}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 24}),
    "gemma": ("gemma", {"head_dim": 64, "num_key_value_heads": 1, "hidden_act": "gelu"}),
    "gemma2": ("gemma2", FAMILIES["gemma2"] | {"attn_logit_softcapping": 0.1}),
    "gemma2, eager": ("gemma2", {**SLIDING, "attn_logit_softcapping": 0.1, "_attn_implementation": "eager"}),
    "gemma3_text": ("gemma3_text", FAMILIES["gemma3_text"]),
    "gemma3": ("gemma3", FAMILIES["gemma3_text"]),
    "phi3": (
        "phi3",
        {"partial_rotary_factor": 0.75, "original_max_position_embeddings": 90, "rope_parameters": LONGROPE},
    ),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}),
    "granite": ("granite", GRANITE),
    "olmo2": ("olmo2", {}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen2_moe": ("qwen2_moe", EXPERTS | {"shared_expert_intermediate_size": 64}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"mlp_only_layers": [0], "norm_topk_prob": True}),
    "granitemoe": ("granitemoe", GRANITE | {"num_local_experts": 4}),
    "olmoe": ("olmoe", {"num_experts": 4, "num_experts_per_tok": 3}),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "gpt_neox": ("gpt_neox", {"num_key_value_heads": None}),
    "phi": ("phi", {}),
    "starcoder2": ("starcoder2", {"sliding_window": 8}),
    "cohere": ("cohere", {"use_qk_norm": True}),
}


def model_of(name, **more):
    family, config = MODELS[name]
    if family != "gemma3":
        return tiny_model(family, **config | more)
    text = tiny_model("gemma3_text", **config | more)
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    with torch.random.fork_rng(devices=[]):
        model = AutoModelForImageTextToText.from_config(Gemma3Config(text_config=text.config, vision_config=tower))
    model.get_decoder().load_state_dict(text.model.state_dict())
    return model.eval()


def interleaved_logits(decoder, ids):
    """By (row, position). Three sequences join at different steps, with prompts in chunks. The first leaves early."""
    sizes = [[5, *[1] * 6], [0, 0, 40, 20, *[1] * 10], [0, 1, 1, 1, 1, 0, 58, 3, *[1] * 9]]
    slots, found = {}, {}
    for step in range(max(map(len, sizes))):
        counts = {row: own[step] for row, own in enumerate(sizes) if step < len(own) and own[step]}
        slots |= {row: decoder.open() for row in counts if row not in slots}
        feeds = [(slots[row], ids[row, len(slots[row].tokens) :][:count].tolist()) for row, count in counts.items()]
        for row, logits in zip(counts, decoder.forward(feeds), strict=True):
            found[row, len(slots[row].tokens) - 1] = logits[0].float().cpu().clone()
            if step == len(sizes[row]) - 1:
                decoder.close(slots[row])
    return found
