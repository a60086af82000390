"""Checkpoints that vLLM loads rightly, and some that it does not. tests/formats/test_vllm.py takes a few too."""

from typing import Any, NamedTuple

import torch

from tests.support.releases import RELEASES, SIZES, release_model
from tests.support.tiny import tiny_model

# Those whose whole forward pass runs without a kernel. Of the others, only the weights are compared.
RUN = ("llama", "qwen2", "qwen3", "gemma2", "gemma3_text", "gpt_neox", "mistral", "phi3", "smollm3", "granite", "olmo3")
RUN += ("olmo2", "gpt2", "opt")
OLDER = {"gpt2": {}, "opt": {"ffn_dim": 256, "word_embed_proj_dim": 128}, "olmo2": {}}
# The published configs have these, which vLLM needs and transformers does not.
PUBLISHED = {"deepseek_v3": {"topk_method": "noaux_tc"}, "lfm2": {"conv_dim": 128, "block_dim": 128}}
MIXTURES = ("mixtral", "qwen3_moe", "qwen3_next", "qwen3_5_moe_text", "granitemoehybrid", "gpt_oss", "deepseek_v3")
MIXTURES += ("glm4_moe", "nemotron_h", "llama4_text")
CT, WIDE, UNTIED = "compressed-tensors", {"hidden_size": 256}, {"tie_word_embeddings": False}
W8, EIGHT = {"bits": 8, "group_size": "channel"}, {"bits": 8}
ALL_ROUTED = {"first_k_dense_replace": 0}
FP8 = {"grid": "fp8", "group_size": "channel"}


class Case(NamedTuple):
    family: str
    format: str
    settings: dict[str, Any]
    config: dict[str, Any]
    runs: bool

    def model(self):
        config = {"dtype": torch.bfloat16, "initializer_range": 0.03, **PUBLISHED.get(self.family, {}), **self.config}
        if self.family in OLDER:
            return tiny_model(self.family, **SIZES | OLDER[self.family] | config)
        return release_model(self.family, **config)


CASES: dict[str, Case] = {}


def add(what, families, formats=(CT,), config=None, fails=(), **settings):
    """`fails` names the families, the formats or the pairs of them that vLLM does not load rightly."""
    for family in families:
        for format in formats:
            runs = not {family, format, (family, format)} & {*fails}
            CASES[f"{what}-{family}-{format}"] = Case(family, format, settings, config or {}, runs)


ALL, PACKED = (*RELEASES, "opt", "olmo2"), (CT, "gptq", "awq")
add("default", ALL, fails=["gpt_oss"])
add("default", ["gpt2"], ["gptq"])
add("default", ["llama", "mixtral", "granitemoehybrid", "gpt_oss", "nemotron_h"], ["dense"])
add("default", ["llama", "qwen2", "phi3", "mixtral", "qwen3_moe", "qwen3_5_moe_text", "glm4_moe"], ["gptq", "awq"])
add("default", ["llama4_text"], ["gptq", "awq"], fails=["llama4_text"])
add("default", ["granitemoehybrid"], ["gptq", "awq"], {"mamba_n_heads": 32, "mamba_d_head": 8}, fails=["gptq"])
add("asymmetric", ["llama", "mixtral", "llama4_text"], [CT, "awq"], fails=["llama4_text"], symmetric=False)
add("asymmetric", ["llama"], ["gptq"], fails=["gptq"], symmetric=False)
add("3-bits", ["llama", "mixtral"], [CT, "gptq"], fails=["gptq"], bits=3)
add("group-256", ["llama"], PACKED, WIDE, fails=["gptq"], group_size=256)
add("group-16", ["llama"], [CT, "gptq"], fails=["gptq"], group_size=16)
add("channel", ["llama", "mixtral"], PACKED, fails=[("mixtral", "awq")], group_size="channel")
add("fp8", ["llama", "mixtral"], fails=["mixtral"], **FP8)
add("nvfp4", ["llama", "mixtral"], grid="nvfp4")
add("mxfp4", ["llama", "mixtral"], grid="mxfp4")

add("w4a8", ["llama", "mixtral"], fails=["mixtral"], activations="int8")
add("w4a8-static", ["llama"], fails=["llama"], activations="int8", static_activations=True)
add("w4a8-fp8", ["llama"], fails=["llama"], activations="fp8")
add("w8a8", ["llama", "mixtral"], activations="int8", **W8)
add("w8a8-groups", ["llama"], fails=["llama"], activations="int8", bits=8, group_size=32)
add("w8a8-static", ["llama"], activations="int8", static_activations=True, **W8)
add("w8a8-fp8", ["llama", "mixtral"], activations="fp8", **FP8)

UNTIED_FAMILIES = [family for family in ALL if family not in ("gemma2", "gpt_oss")]
add("head", UNTIED_FAMILIES, config=UNTIED, fails=["qwen3_next", "mamba2", "opt"], head_bits=8)
add("head", ["llama"], ["gptq"], head_bits=8)
add("head", ["gpt_oss"], fails=["gpt_oss"], head_bits=8, skip="experts")
add("tied-head", ["llama", "qwen2", "gemma2"], config={"tie_word_embeddings": True}, fails=[CT], head_bits=8)
FLOAT_EMBEDDINGS = ["mixtral", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "granitemoehybrid", "glm4_moe", "lfm2"]
add("embeddings", UNTIED_FAMILIES, config=UNTIED, fails=[*FLOAT_EMBEDDINGS, "mamba2", "opt"], embedding_bits=8)
add("6-bit-embeddings", ["llama"], fails=["llama"], embedding_bits=6)

add("float-experts", MIXTURES, skip="experts")
add("float-experts", ["mixtral", "qwen3_moe"], ["gptq", "awq"], skip="experts")
add("float-block", ["mixtral", "qwen3_moe"], PACKED, fails=[("mixtral", CT)], skip="0.mlp.experts")
add("float-block", ["qwen3_next", "qwen3_5_moe_text"], skip="0.mlp.experts")
add("float-block", ["llama4_text"], fails=[CT], skip="0.feed_forward.experts")
add("float-block", ["deepseek_v3", "glm4_moe"], config=ALL_ROUTED, fails=["deepseek_v3"], skip="0.mlp.experts")
add("float-block", ["granitemoehybrid"], fails=[CT], skip="0.block_sparse_moe.experts")
add("budget", ["llama", "qwen3_5_text", "deepseek_v3"], target_bits=5, fused_alike=True)
add("size", ["llama", "qwen3_moe"], size="330kB", runtime="vllm")
add("two-widths", ["llama", "mixtral"], overrides={"self_attn": EIGHT, "o_proj": {"bits": 5}})
add("wider-experts", ["mixtral", "qwen3_moe"], [CT, "gptq"], overrides={"experts": EIGHT})
add("wider-experts", ["nemotron_h", "granitemoehybrid"], overrides={"experts": EIGHT})
add("wider-block", ["mixtral"], [CT, "gptq"], overrides={"0.mlp.experts": EIGHT})
add("wider-down", ["qwen3_moe"], [CT, "gptq"], fails=["qwen3_moe"], overrides={"down_proj": EIGHT})
add("float-mamba", ["granitemoehybrid"], [CT, "awq"], skip="mamba")

for family, parts in (
    ("llama", ["gate_proj", "up_proj"]),
    ("qwen3_5_text", ["in_proj_z", "in_proj_qkv"]),
    ("deepseek_v3", ["q_a_proj", "kv_a_proj_with_mqa"]),
    ("lfm2", ["w3", "w1"]),
):
    formats = [CT] if family == "deepseek_v3" else [CT, "gptq"]  # its sizes are not multiples of 32
    add("part-of-a-set", [family], formats, fails=[family], overrides={parts[0]: EIGHT})
    add("whole-set", [family], formats, overrides=dict.fromkeys(parts, EIGHT))
