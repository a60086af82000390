"""The traits that families are made of, each with its settings as GGUF's keys and back."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from qworkbench.formats.gguf.rope import FULL, SLIDING

Config = Any  # a family's own, or the text part of it
Values = dict[str, Any]
Shapes = Mapping[str, tuple[int, ...]]  # of a file's tensors

LINEAR = "linear_attention"
KV_HEADS, WINDOW, PATTERN = "attention.head_count_kv", "attention.sliding_window", "attention.sliding_window_pattern"
HIDDEN, EXPERT_HIDDEN, SHARED_HIDDEN = (f"{of}feed_forward_length" for of in ("", "expert_", "expert_shared_"))
EPSILON, CAP = "attention.layer_norm_rms_epsilon", "final_logit_softcapping"
SIGMOID = 2  # as a value of `expert_gating_func`


@dataclass(frozen=True)
class Trait:
    """Later traits of a family win over earlier ones.

    keys: the setting that each key holds. defaults: what a key is where a file leaves it out.
    write, read: the keys, and the settings, that have to be worked out. A key of None is left out.
    assumes: the settings that llama.cpp takes for granted, each as a value or a tuple of values.
    limits: by what else llama.cpp does, whether that is wrong for this model.
    """

    keys: Mapping[str, str] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    write: Callable[[Config], Values] = lambda config: {}
    read: Callable[[Values, Shapes], Values] = lambda own, shapes: {}
    assumes: Callable[[Config], Values] = lambda config: {}
    limits: Callable[[Config], Mapping[str, bool]] = lambda config: {}


def assuming(**settings: Any) -> Trait:
    return Trait(assumes=lambda config: settings)


def present(setting: str, ending: str) -> Trait:
    """A setting that is true if the file has such a tensor."""
    return Trait(read=lambda own, shapes: {setting: any(name.endswith(ending) for name in shapes)})


def head_size(config: Config) -> int:
    """Where blocks differ, that of the last."""
    config = config.per_layer_config[config.num_hidden_layers - 1] if config.is_heterogeneous else config
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def head_size_in(own: Values) -> int:
    return own.get("attention.key_length") or own["embedding_length"] // own["attention.head_count"]


def each(own: Values, key: str) -> list[Any]:
    """A key's value in each block."""
    return own[key] if isinstance(own[key], list) else [own[key]] * own["block_count"]


def in_blocks(config: Config, value: int, *kinds: str) -> list[int]:
    return [value if kind in kinds else 0 for kind in config.layer_types]


def every(period: int, blocks: int, others: Any, last: Any = FULL) -> list[Any]:
    return [others if (index + 1) % period else last for index in range(blocks)]


def period_of(kinds: Sequence[Any], last: Any = FULL) -> int:
    return [*kinds, last].index(last) + 1


def sliding(usual: int) -> Trait:
    """All blocks have a window but every so many. llama.cpp takes that for the `usual` number, unless it is told."""

    def write(c: Config) -> Values:
        period, blocks = period_of(c.layer_types), c.num_hidden_layers
        return {PATTERN: None if c.layer_types == every(usual, blocks, SLIDING) else period}

    def read(own: Values, shapes: Shapes) -> Values:
        period = own[PATTERN] if isinstance(own.get(PATTERN), int) else usual
        return {"layer_types": every(period if own[WINDOW] else 1, own["block_count"], SLIDING)}

    def assumes(c: Config) -> Values:
        return {"layer_types": every(period_of(c.layer_types), c.num_hidden_layers, SLIDING)}

    return Trait({WINDOW: "sliding_window"}, {WINDOW: 0}, write, read, assumes)


def mamba(heads: str, size: str, state: str, groups: str, kernel: str) -> Trait:
    """Each argument is what this family calls that setting."""
    return Trait(
        {"ssm.time_step_rank": heads, "ssm.state_size": state, "ssm.group_count": groups, "ssm.conv_kernel": kernel},
        write=lambda c: {"ssm.inner_size": getattr(c, heads) * getattr(c, size)},
        read=lambda own, shapes: {size: own["ssm.inner_size"] // own["ssm.time_step_rank"]},
        limits=lambda c: {"does not limit the time step": tuple(c.time_step_limit) != (0, math.inf)},
    )


BLOCKS = Trait({"embedding_length": "hidden_size", "block_count": "num_hidden_layers"})
HEADS = Trait({"context_length": "max_position_embeddings", "attention.head_count": "num_attention_heads"})
GROUPED_HEADS = Trait(
    {KV_HEADS: "num_key_value_heads"},
    write=lambda c: dict.fromkeys(("attention.key_length", "attention.value_length"), head_size(c)),
    read=lambda own, shapes: {"head_dim": head_size_in(own)},
)
EVEN_HEADS = Trait(assumes=lambda c: {"head_dim": (c.hidden_size // c.num_attention_heads, None)})
MLP = Trait({HIDDEN: "intermediate_size"})
RMS_NORM = Trait({EPSILON: "rms_norm_eps"})
SILU = assuming(hidden_act=("silu", "swish"))
NO_BIASES = assuming(attention_bias=False, mlp_bias=False)
ATTENTION_BIASES, MLP_BIASES = present("attention_bias", "attn_q.bias"), present("mlp_bias", "ffn_up.bias")
NO_WINDOW = assuming(use_sliding_window=False)
IDLE_WINDOW = Trait(
    read=lambda own, shapes: {"sliding_window": None},
    limits=lambda c: {
        f"has no sliding window for it, so it is right only within sliding_window={c.sliding_window} (to keep to that, "
        "lower max_position_embeddings in its config)": (c.sliding_window or math.inf) < c.max_position_embeddings
    },
)

EXPERTS = Trait({"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"})
QWEN_EXPERTS = Trait(
    {"expert_count": "num_experts", "expert_used_count": "num_experts_per_tok", EXPERT_HIDDEN: "moe_intermediate_size"},
    assumes=lambda c: {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []},
)
QWEN_SHARED_EXPERT = Trait({SHARED_HIDDEN: "shared_expert_intermediate_size"})
# DeepSeek's router, which first chooses groups of experts. Choosing all of the groups is having none.
SIGMOID_EXPERTS = Trait(
    {
        **{"expert_count": "n_routed_experts", "expert_used_count": "num_experts_per_tok"},
        **{EXPERT_HIDDEN: "moe_intermediate_size", "expert_shared_count": "n_shared_experts"},
        **{"expert_weights_scale": "routed_scaling_factor", "expert_weights_norm": "norm_topk_prob"},
        **{"expert_group_count": "n_group", "expert_group_used_count": "topk_group"},
    },
    {"expert_weights_scale": 1.0, "expert_weights_norm": False, "expert_group_count": 1, "expert_group_used_count": 1},
    lambda c: {
        **{"expert_gating_func": SIGMOID, "expert_weights_scale": float(c.routed_scaling_factor)},
        **({"expert_group_count": None, "expert_group_used_count": None} if c.topk_group == c.n_group else {}),
    },
)
DENSE_FIRST = Trait({"leading_dense_block_count": "first_k_dense_replace"}, {"leading_dense_block_count": 0})

_SCALES = {"attention.scale": "attention_multiplier", "logit_scale": "logits_scaling"}
_SCALES |= {"embedding_scale": "embedding_multiplier", "residual_scale": "residual_multiplier"}
GRANITE_SCALES = Trait(
    write=lambda c: {key: float(getattr(c, setting)) for key, setting in _SCALES.items()},
    read=lambda own, shapes: (
        {setting: own.get(key) or 1.0 for key, setting in _SCALES.items()}
        | {"attention_multiplier": own.get("attention.scale") or head_size_in(own) ** -0.5}
    ),
)
GATED_DELTA = Trait(
    {
        **{"ssm.conv_kernel": "linear_conv_kernel_dim", "ssm.state_size": "linear_key_head_dim"},
        **{"ssm.group_count": "linear_num_key_heads", "ssm.time_step_rank": "linear_num_value_heads"},
    },
    {"full_attention_interval": 4},
    lambda c: {
        "ssm.inner_size": c.linear_value_head_dim * c.linear_num_value_heads,
        "full_attention_interval": period_of(c.layer_types),
    },
    lambda own, shapes: {"layer_types": every(own["full_attention_interval"], own["block_count"], LINEAR)},
    lambda c: {
        "linear_value_head_dim": c.linear_key_head_dim,
        "layer_types": every(period_of(c.layer_types), c.num_hidden_layers, LINEAR),
    },
)
# The frequencies that a picture's time, height and width turn. For text, all three are the token's place.
SECTIONS = Trait(
    write=lambda c: {"rope.dimension_sections": [*c.rope_parameters.get("mrope_section", (11, 11, 10)), 0]}
)
GEMMA = assuming(hidden_activation="gelu_pytorch_tanh", use_bidirectional_attention=(None, False, "vision"))
FINAL_CAP = Trait(
    write=lambda c: {CAP: float(c.final_logit_softcapping or 0)},
    read=lambda own, shapes: {CAP: own.get(CAP) or None},
)


def gemma_queries(blocks_of_27b: int) -> Trait:
    """llama.cpp knows the one model that scales its queries differently by the number of its blocks."""

    def scalar(c: Config) -> int:
        return c.hidden_size // c.num_attention_heads if c.num_hidden_layers == blocks_of_27b else c.head_dim

    return Trait(assumes=lambda c: {"query_pre_attn_scalar": scalar(c)})
