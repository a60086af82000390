"""One record for each family that llama.cpp runs. tests/interop holds every one of them against it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from qworkbench.formats.gguf import traits as t
from qworkbench.formats.gguf.rope import FULL, SLIDING, Rope
from qworkbench.formats.gguf.traits import HIDDEN, KV_HEADS, LINEAR, Config, Shapes, Trait, Values, assuming, each

ANY_ROPE = Rope(("linear", "yarn", "llama3", "longrope"))
PARTIAL_ROPE = Rope(partial=True)


@dataclass(frozen=True)
class Family:
    """`name` is transformers' for it, and `architecture` llama.cpp's.

    neighbours: llama.cpp's rope pairs neighbouring rows of a head, where transformers pairs its two halves.
    gains_from_zero: its norms multiply by 1 + weight.
    tiled_values: llama.cpp has the value heads of its linear attention in another order.
    tied: whether the head has to be the embeddings, if llama.cpp insists. when: the models that this record is for.
    """

    name: str
    architecture: str
    traits: Sequence[Trait]
    rope: Rope | None = Rope()  # noqa: RUF009
    neighbours: bool = False
    gains_from_zero: bool = False
    tiled_values: bool = False
    tied: bool | None = None
    when: Callable[[Config], bool] = lambda config: True


def _read_deepseek(own: Values, shapes: Shapes) -> Values:
    if own.get("expert_gating_func") != t.SIGMOID:
        raise ValueError("it routes as DeepSeek-V2 does, and only V3's way is read")
    keys, values = (own.get(f"attention.{of}_length_mla") or own[f"attention.{of}_length"] for of in ("key", "value"))
    return {
        **{"qk_nope_head_dim": keys - own["rope.dimension_count"], "v_head_dim": values},
        **{"num_key_value_heads": own["attention.head_count"], "q_lora_rank": own.get("attention.q_lora_rank") or None},
    }


def _limits_of_deepseek(c: Config) -> dict[str, bool]:
    rope = c.rope_parameters
    alike = rope.get("mscale") and rope["mscale"] == rope.get("mscale_all_dim") and not rope.get("attention_factor")
    return {
        "takes YaRN's mscale and mscale_all_dim to be equal": rope.get("rope_type") == "yarn" and not alike,
        "takes one of 26 or 27 blocks to have no q_lora_rank": c.num_hidden_layers in (26, 27) and bool(c.q_lora_rank),
    }


def _write_gemma4(c: Config) -> Values:
    blocks = [c.per_layer_config[index] for index in range(c.num_hidden_layers)]
    size, doubled = blocks[t.period_of(c.layer_types, SLIDING) % (len(blocks) + 1) - 1].head_dim, c.use_double_wide_mlp
    first_shared = len(blocks) - c.num_kv_shared_layers
    experts = {"expert_count": c.num_experts, "expert_used_count": c.top_k_experts}
    return {
        **dict.fromkeys(("attention.key_length", "attention.value_length"), t.head_size(c)),
        **dict.fromkeys(("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"), size),
        KV_HEADS: [block.num_key_value_heads for block in blocks],
        HIDDEN: [c.intermediate_size * (2 if doubled and i >= first_shared > 0 else 1) for i in range(len(blocks))],
        t.PATTERN: [kind == SLIDING for kind in c.layer_types],
        **(experts | {t.EXPERT_HIDDEN: c.moe_intermediate_size} if c.enable_moe_block else {}),
    }


def _read_gemma4(own: Values, shapes: Shapes) -> Values:
    windowed, heads, widths = each(own, t.PATTERN), each(own, KV_HEADS), each(own, HIDDEN)
    experts = {"num_experts": own.get("expert_count"), "top_k_experts": own.get("expert_used_count")}
    return {
        "layer_types": [SLIDING if has_window else FULL for has_window in windowed],
        **{"head_dim": own["attention.key_length_swa"], "global_head_dim": own["attention.key_length"]},
        **{"num_key_value_heads": heads[0], "num_global_key_value_heads": heads[-1]},
        **{"intermediate_size": widths[0], "use_double_wide_mlp": widths[-1] != widths[0]},
        "attention_k_eq_v": f"blk.{windowed.index(False)}.attn_v.weight" not in shapes,
        **experts,
        **{"enable_moe_block": bool(own.get("expert_count")), "moe_intermediate_size": own.get(t.EXPERT_HIDDEN)},
    }


def _limits_of_sharing(c: Config) -> dict[str, bool]:
    last = c.layer_types[: c.num_hidden_layers - c.num_kv_shared_layers][-2:]
    words = "shares the keys of a sliding block and of a full one that follows it"
    return {words: bool(c.num_kv_shared_layers) and last != [SLIDING, FULL]}


def _assumed_of_llama4(c: Config) -> Values:
    blocks, step = c.num_hidden_layers, c.interleave_moe_layer_step
    return {
        **{"no_rope_layers": t.every(4, blocks, 1, 0), "layer_types": t.every(4, blocks, "chunked_attention")},
        **{"moe_layers": [*range(step - 1, blocks, step)], "use_qk_norm": c.num_local_experts != 128},
        **{"attention_chunk_size": 8192, "floor_scale": 8192, "attn_scale": 0.1, "attn_temperature_tuning": (True, 4)},
    }


def _hidden_units_of_lfm2(c: Config) -> int:
    if not c.block_auto_adjust_ff_dim:
        return c.intermediate_size
    if c.block_ffn_dim_multiplier is None:
        return 2 * c.intermediate_size // 3
    units = int(c.block_ffn_dim_multiplier * (2 * c.intermediate_size // 3))
    return units + -units % c.block_multiple_of


def _hybrid(other: str) -> Trait:
    """A block with no heads is of the `other` kind."""
    return Trait(
        write=lambda c: {KV_HEADS: t.in_blocks(c, c.num_key_value_heads, FULL)},
        read=lambda own, shapes: {
            "num_key_value_heads": max(each(own, KV_HEADS)),
            "layer_types": [FULL if heads else other for heads in each(own, KV_HEADS)],
        },
    )


def _nemotron(kind: str, width: str) -> tuple[Trait, ...]:
    """Each of its blocks is attention, a Mamba layer, or an MLP of this `kind`."""

    def read(own: Values, shapes: Shapes) -> Values:
        heads, widths = each(own, KV_HEADS), each(own, HIDDEN)
        kinds = [kind if units else FULL if count else LINEAR for count, units in zip(heads, widths, strict=True)]
        return {"num_key_value_heads": max(heads), width: max(widths), "layers_block_type": kinds}

    blocks = Trait(
        {t.EPSILON: "layer_norm_epsilon"},
        write=lambda c: {
            KV_HEADS: t.in_blocks(c, c.num_key_value_heads, FULL),
            HIDDEN: t.in_blocks(c, getattr(c, width), kind),
        },
        read=read,
        limits=lambda c: {"takes either MLPs or experts, and not both": {"mlp", "moe"} <= {*c.layer_types}},
    )
    return (
        *(t.BLOCKS, t.HEADS, t.GROUPED_HEADS, blocks, t.NO_BIASES, t.present("use_conv_bias", "ssm_conv1d.bias")),
        t.mamba("mamba_num_heads", "mamba_head_dim", "ssm_state_size", "n_groups", "conv_kernel"),
        assuming(mlp_hidden_act="relu2", mamba_hidden_act="silu", use_bias=False, mamba_proj_bias=False),
    )


_ATTENTION = (t.BLOCKS, t.HEADS, t.GROUPED_HEADS, t.RMS_NORM, t.SILU)
_LLAMA = (*_ATTENTION, t.MLP)
_QWEN3 = (*_LLAMA, t.NO_BIASES, t.NO_WINDOW)
_GEMMA = (t.BLOCKS, t.HEADS, t.GROUPED_HEADS, t.RMS_NORM, t.MLP, t.NO_BIASES, t.GEMMA)
_PER_TOKEN = Trait(read=lambda own, shapes: {"vocab_size_per_layer_input": shapes["token_embd.weight"][0]})
_INPUTS_KEY, _SHARED_KEY = "embedding_length_per_layer_input", "attention.shared_kv_layers"
_SHARING = Trait(
    {_INPUTS_KEY: "hidden_size_per_layer_input", _SHARED_KEY: "num_kv_shared_layers"}, limits=_limits_of_sharing
)

_GPT2 = Trait(
    {HIDDEN: "n_inner", "attention.layer_norm_epsilon": "layer_norm_epsilon"},
    write=lambda c: {HIDDEN: c.n_inner or 4 * c.hidden_size},
    assumes=lambda c: {
        "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
        **{"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    },
)
_NEOX = Trait(
    {"attention.layer_norm_epsilon": "layer_norm_eps", "use_parallel_residual": "use_parallel_residual"},
    assumes=lambda c: {"hidden_act": ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "attention_bias": True},
)
_MINISTRAL = Trait(
    write=lambda c: {"attention.temperature_scale": float(c.rope_parameters.get("llama_4_scaling_beta") or 0)},
    read=lambda own, shapes: {
        "rope_parameters": {
            "llama_4_scaling_beta": own.get("attention.temperature_scale", 0.0),
            "original_max_position_embeddings": own.get("rope.scaling.original_context_length", own["context_length"]),
        }
    },
)
_PHI3 = Trait(
    write=lambda c: {t.WINDOW: 0},
    read=lambda own, shapes: {
        "original_max_position_embeddings": own.get("rope.scaling.original_context_length", own["context_length"]),
        "sliding_window": own.get(t.WINDOW) or None,
    },
)
_SMOLLM3 = Trait(assumes=lambda c: {"no_rope_layers": t.every(4, c.num_hidden_layers, 1, 0)})
_OLMO3 = Trait(
    limits=lambda c: {
        "has one rope_theta for all blocks": c.rope_parameters[SLIDING]["rope_theta"]
        != c.rope_parameters[FULL]["rope_theta"]
    },
    read=lambda own, shapes: {
        "rope_parameters": {SLIDING: {"rope_type": "default", "rope_theta": own["rope.freq_base"]}}
    },
)
_CAPS = {t.CAP: t.CAP, "attn_logit_softcapping": "attn_logit_softcapping"}
_GEMMA2 = Trait(
    _CAPS,
    write=lambda c: {cap: float(getattr(c, cap) or 0) for cap in _CAPS},
    limits=lambda c: {"always caps its attention and its logits": not all(getattr(c, cap) for cap in _CAPS)},
)
_GEMMA3N = Trait(
    read=lambda own, shapes: {"intermediate_size": each(own, HIDDEN)},
    assumes=lambda c: {
        **{"hidden_size_per_layer_input": 256, "laurel_rank": 64, "final_logit_softcapping": 30.0},
        **{"altup_num_inputs": 4, "altup_active_idx": 0, "altup_correct_scale": True},
        "num_kv_shared_layers": max(0, c.num_hidden_layers - 20),
        "activation_sparsity_pattern": [0.95 if index < 10 else 0.0 for index in range(c.num_hidden_layers)],
    },
)
_GEMMA4 = Trait({t.WINDOW: "sliding_window"}, write=_write_gemma4, read=_read_gemma4)
_GRANITE_WITHOUT_MAMBA = Trait(
    write=lambda c: {HIDDEN: c.shared_intermediate_size},
    assumes=lambda c: {"num_local_experts": 0, "position_embedding_type": "rope"},
)
_GRANITE_HYBRID = Trait(
    {t.SHARED_HIDDEN: "shared_intermediate_size", **t.EXPERTS.keys},
    {"expert_count": 0, "expert_used_count": 0, "rope.scaling.finetuned": True},
    lambda c: {
        "rope.scaling.finetuned": c.position_embedding_type == "rope",
        **({} if c.num_local_experts else {HIDDEN: c.shared_intermediate_size, "expert_used_count": 0}),
    },
    lambda own, shapes: {"position_embedding_type": "rope" if own["rope.scaling.finetuned"] else None},
    lambda c: {"mamba_expand": 2, "mamba_proj_bias": False},
)
_GPT_OSS = Trait(
    {t.EXPERT_HIDDEN: "intermediate_size"},
    read=lambda own, shapes: {"rope_parameters": {"truncate": False} if own.get("rope.scaling.type") == "yarn" else {}},
    assumes=lambda c: {"attention_bias": True, "swiglu_limit": 7.0, "swiglu_alpha": 1.702},
)
# llama.cpp caches only the latent vector, as the one head of keys and values that all the queries read.
_DEEPSEEK = Trait(
    {"attention.kv_lora_rank": "kv_lora_rank", "rope.dimension_count": "qk_rope_head_dim"},
    write=lambda c: {
        **{KV_HEADS: 1, "attention.q_lora_rank": c.q_lora_rank or 0},
        **{"attention.key_length": c.kv_lora_rank + c.qk_rope_head_dim, "attention.value_length": c.kv_lora_rank},
        "attention.key_length_mla": c.qk_nope_head_dim + c.qk_rope_head_dim,
        "attention.value_length_mla": c.v_head_dim,
    },
    read=_read_deepseek,
    assumes=lambda c: {"rope_interleave": True},
    limits=_limits_of_deepseek,
)
_LFM2 = Trait(
    {t.EPSILON: "norm_eps", "shortconv.l_cache": "conv_L_cache"},
    write=lambda c: {HIDDEN: _hidden_units_of_lfm2(c)},
    read=lambda own, shapes: {"intermediate_size": own[HIDDEN], "block_auto_adjust_ff_dim": False},
    assumes=lambda c: {"conv_bias": False},
)
_NEMOTRON_EXPERTS = Trait(
    {t.SHARED_HIDDEN: "moe_shared_expert_intermediate_size", "moe_latent_size": "moe_latent_size"},
    {"moe_latent_size": None},
)
_LLAMA4 = Trait(
    {HIDDEN: "intermediate_size_mlp", t.EXPERT_HIDDEN: "intermediate_size"}
    | {"interleave_moe_layer_step": "interleave_moe_layer_step"},
    assumes=_assumed_of_llama4,
)
_MAMBA2 = Trait(
    {t.EPSILON: "layer_norm_epsilon"},
    # It has no use for a context or an MLP. Some releases of llama.cpp take its heads from the attention's key.
    write=lambda c: {"context_length": 2**20, HIDDEN: 0, "attention.head_count": c.num_heads},
    assumes=lambda c: {"expand": 2, "use_bias": False, "use_conv_bias": True},
)
_QWEN3_5 = (*_ATTENTION, t.NO_BIASES, t.GATED_DELTA, t.SECTIONS)

# Of the records of one architecture, a file is read by the first that has experts if the file has.
FAMILIES = (
    Family("llama", "llama", (*_LLAMA, t.ATTENTION_BIASES, t.MLP_BIASES), ANY_ROPE, neighbours=True),
    Family("mistral", "llama", (*_LLAMA, t.IDLE_WINDOW), ANY_ROPE, neighbours=True),
    Family("mixtral", "llama", (*_LLAMA, t.IDLE_WINDOW, t.EXPERTS), ANY_ROPE, neighbours=True),
    Family(
        "ministral3",
        "mistral3",
        (*_LLAMA, t.IDLE_WINDOW, _MINISTRAL),
        Rope(ANY_ROPE.types, log_unit=1.0),
        neighbours=True,
    ),
    Family("smollm3", "smollm3", (*_QWEN3, _SMOLLM3), neighbours=True),
    Family("llama4_text", "llama4", (*_ATTENTION, t.NO_BIASES, t.EXPERTS, _LLAMA4), Rope(("linear", "yarn", "llama3"))),
    Family("qwen2", "qwen2", (*_LLAMA, t.NO_WINDOW, t.EVEN_HEADS)),
    Family("qwen3", "qwen3", _QWEN3),
    Family("qwen3_moe", "qwen3moe", (*_QWEN3, t.QWEN_EXPERTS)),
    Family(
        "qwen3_next",
        "qwen3next",
        (*_QWEN3, t.GATED_DELTA, t.QWEN_EXPERTS, t.QWEN_SHARED_EXPERT),
        PARTIAL_ROPE,
        gains_from_zero=True,
    ),
    Family("qwen3_5_text", "qwen35", (*_QWEN3_5, t.MLP), PARTIAL_ROPE, gains_from_zero=True, tiled_values=True),
    Family(
        "qwen3_5_moe_text",
        "qwen35moe",
        (*_QWEN3_5, t.QWEN_EXPERTS, t.QWEN_SHARED_EXPERT),
        PARTIAL_ROPE,
        gains_from_zero=True,
        tiled_values=True,
    ),
    Family("gemma2", "gemma2", (*_GEMMA, t.sliding(2), t.gemma_queries(46), _GEMMA2), gains_from_zero=True, tied=True),
    Family(
        "gemma3_text",
        "gemma3",
        (*_GEMMA, t.sliding(6), t.gemma_queries(62), t.FINAL_CAP, assuming(attn_logit_softcapping=None)),
        Rope(("linear",), sliding_base=1e4),
        gains_from_zero=True,
    ),
    Family(
        "gemma3n_text",
        "gemma3n",
        (*_GEMMA, t.sliding(5), _PER_TOKEN, _SHARING, _GEMMA3N),
        Rope(("linear",), sliding_base=1e4),
        tied=True,
    ),
    Family(
        "gemma4_text",
        "gemma4",
        (t.BLOCKS, t.HEADS, t.RMS_NORM, t.NO_BIASES, t.GEMMA, t.FINAL_CAP, _PER_TOKEN, _SHARING, _GEMMA4),
        Rope(("proportional",), sliding_base=1e4),
    ),
    Family("phi3", "phi3", (*_LLAMA, t.EVEN_HEADS, t.IDLE_WINDOW, _PHI3), Rope(("longrope",), partial=True)),
    Family(
        "olmo3", "olmo2", (*_LLAMA, t.EVEN_HEADS, t.NO_BIASES, t.sliding(4), _OLMO3), Rope(sliding_base=5e5), tied=False
    ),
    Family(
        "granite", "granite", (*_LLAMA, t.ATTENTION_BIASES, t.MLP_BIASES, t.GRANITE_SCALES), ANY_ROPE, neighbours=True
    ),
    Family(
        "granitemoehybrid",
        "granite",
        (*_LLAMA, t.ATTENTION_BIASES, t.GRANITE_SCALES, _GRANITE_WITHOUT_MAMBA),
        ANY_ROPE,
        neighbours=True,
        when=lambda c: LINEAR not in c.layer_types,
    ),
    Family(
        "granitemoehybrid",
        "granitehybrid",
        (
            *(*_LLAMA, t.ATTENTION_BIASES, t.GRANITE_SCALES, _hybrid(LINEAR), _GRANITE_HYBRID),
            t.mamba("mamba_n_heads", "mamba_d_head", "mamba_d_state", "mamba_n_groups", "mamba_d_conv"),
            t.present("mamba_conv_bias", "ssm_conv1d.bias"),
        ),
        neighbours=True,
    ),
    Family("gpt_oss", "gpt-oss", (*_LLAMA, t.EXPERTS, t.sliding(2), _GPT_OSS), tied=False),
    Family(
        "deepseek_v3",
        "deepseek2",
        (t.BLOCKS, t.HEADS, t.RMS_NORM, t.SILU, t.MLP, t.NO_BIASES, t.SIGMOID_EXPERTS, t.DENSE_FIRST, _DEEPSEEK),
        Rope(("yarn",), log_unit=0.1),
    ),
    Family(
        "glm4_moe",
        "glm4moe",
        (*_LLAMA, t.SIGMOID_EXPERTS, t.DENSE_FIRST, t.ATTENTION_BIASES, t.present("use_qk_norm", "attn_q_norm.weight")),
        PARTIAL_ROPE,
    ),
    Family("lfm2", "lfm2", (t.BLOCKS, t.HEADS, t.EVEN_HEADS, _hybrid("conv"), _LFM2)),
    Family(
        "nemotron_h",
        "nemotron_h",
        _nemotron("mlp", "intermediate_size"),
        None,
        when=lambda c: "moe" not in c.layer_types,
    ),
    Family(
        "nemotron_h",
        "nemotron_h_moe",
        (*_nemotron("moe", "moe_intermediate_size"), t.SIGMOID_EXPERTS, _NEMOTRON_EXPERTS),
        None,
    ),
    Family(
        "mamba2",
        "mamba2",
        (t.BLOCKS, t.SILU, t.mamba("num_heads", "head_dim", "state_size", "n_groups", "conv_kernel"), _MAMBA2),
        None,
    ),
    Family("gpt_neox", "gptneox", (t.BLOCKS, t.HEADS, t.MLP, _NEOX), PARTIAL_ROPE, tied=False),
    Family("gpt2", "gpt2", (t.BLOCKS, t.HEADS, _GPT2), None),
)
