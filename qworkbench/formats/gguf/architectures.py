"""What llama.cpp calls each family's settings and tensors."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig

_SHARED = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
}
_LIKE_LLAMA = _SHARED | {
    "feed_forward_length": "intermediate_size",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_LIKE_GPT2 = _SHARED | {"feed_forward_length": "n_inner", "attention.layer_norm_epsilon": "layer_norm_epsilon"}
KEYS = {"llama": _LIKE_LLAMA, "qwen2": _LIKE_LLAMA, "qwen3": _LIKE_LLAMA, "gpt2": _LIKE_GPT2}

ROPE_FACTORS = "rope_freqs.weight"
# llama.cpp takes these for granted, and the file has no key for them.
_ASSUMED = {
    "hidden_act": ("silu", "swish"),
    "use_sliding_window": (False,),
    "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
}
_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


def architecture_conflicts(config: PreTrainedConfig) -> list[str]:
    family = config.model_type
    if family not in KEYS:
        return [f"gguf is written for {', '.join(KEYS)}, and this is a {family}. Use another format."]
    odd = [
        f"{key}={getattr(config, key)!r}"
        for key, usual in _ASSUMED.items()
        if getattr(config, key, usual[0]) not in usual
    ]
    if family == "qwen3" and config.attention_bias:
        odd.append("attention_bias=True")
    if family == "qwen2" and _head_size(config) * config.num_attention_heads != config.hidden_size:
        odd.append(f"head_dim={config.head_dim}")
    ropes = ("default", "linear", *(["llama3"] if family == "llama" else []))
    if family != "gpt2" and (rope := config.rope_parameters.get("rope_type", "default")) not in ropes:
        odd.append(f"the rope type {rope!r}")
    return [f"gguf is not written for a model with {' and '.join(odd)}. Use another format."] if odd else []


def tensor_names(config: PreTrainedConfig) -> Callable[[str], str]:
    """From one such as "model.layers.3.mlp.up_proj.weight" to "blk.3.ffn_up.weight", by llama.cpp's own table."""
    from gguf import MODEL_ARCH_NAMES, TensorNameMap

    family = next(family for family, name in MODEL_ARCH_NAMES.items() if name == config.model_type)
    table = TensorNameMap(family, config.num_hidden_layers)
    return lambda name: table[name.rpartition(".")[0]] + name[name.rindex(".") :]


def row_order(name: str, rows: int, config: PreTrainedConfig) -> Tensor | None:
    """Which of our rows each of the file's is. Rope pairs a head's two halves here, and in its Llama, neighbours."""
    if config.model_type != "llama" or not re.search(r"\.attn_[qk]\.", name):
        return None
    return torch.arange(rows).view(-1, 2, _head_size(config) // 2).transpose(1, 2).flatten()


def describe(config: PreTrainedConfig) -> dict[str, Any]:
    family = config.model_type
    keys = {key: getattr(config, setting) for key, setting in KEYS[family].items()}
    if family == "gpt2":
        keys["feed_forward_length"] = config.n_inner or 4 * config.hidden_size
    else:
        rope = config.rope_parameters
        keys |= dict.fromkeys(("attention.key_length", "attention.value_length"), _head_size(config))
        keys |= {"rope.dimension_count": _head_size(config), "rope.freq_base": float(rope["rope_theta"])}
        if rope.get("rope_type") == "linear":
            keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": float(rope["factor"])}
    return {f"{family}.{key}": value for key, value in (keys | {"vocab_size": config.vocab_size}).items()}


def rope_factors(config: PreTrainedConfig) -> Tensor | None:
    """Llama 3 divides its slow frequencies by a factor, leaves the fast ones, and blends those between."""
    rope = getattr(config, "rope_parameters", None) or {}
    return _llama3_factors(rope, _head_size(config)) if rope.get("rope_type") == "llama3" else None


def config_from(
    metadata: Mapping[str, Any], names: Collection[str], rows: int, factors: Tensor | None
) -> PreTrainedConfig:
    """`names` are the file's tensors, and `rows` its embeddings'. Raises KeyError or ValueError."""
    family = metadata["general.architecture"]
    own = {key.removeprefix(f"{family}."): value for key, value in metadata.items() if key.startswith(f"{family}.")}
    own.setdefault("attention.head_count_kv", own["attention.head_count"])
    # A float32 has seven digits; the rest would only make the config differ from its original's.
    own = {key: float(f"{value:.7g}") if isinstance(value, float) else value for key, value in own.items()}
    settings = {setting: own[key] for key, setting in KEYS[family].items()}
    if not all(isinstance(value, int | float) and value > 0 for value in settings.values()):
        raise ValueError("one of its sizes is not a positive number")
    if own["block_count"] > len(names):
        raise ValueError("it has more blocks than tensors")
    if own.get("expert_count"):
        raise ValueError("its routed experts are not read")
    settings |= {"vocab_size": rows, "tie_word_embeddings": "output.weight" not in names}
    settings |= {"bos_token_id": None, "eos_token_id": None}
    if family != "gpt2":
        size = own.get("attention.key_length") or own["embedding_length"] // own["attention.head_count"]
        if own.get("rope.dimension_count", size) != size or size % 2:
            raise ValueError("its rope turns only part of each head")
        settings |= {"head_dim": size, "rope_parameters": _rope(own, size, factors)}
    if family == "llama":
        settings |= {"attention_bias": "blk.0.attn_q.bias" in names, "mlp_bias": "blk.0.ffn_up.bias" in names}
    return AutoConfig.for_model(family, **settings)


def _head_size(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _rope(own: Mapping[str, Any], size: int, factors: Tensor | None) -> dict[str, Any]:
    rope = {"rope_theta": own.get("rope.freq_base", 10000.0)}
    # Older files name no type, which llama.cpp takes for linear. To it, a factor of 0 is none.
    factor = own.get("rope.scaling.factor", own.get("rope.scale_linear")) or 1.0
    scaling = own.get("rope.scaling.type", "none" if factor == 1 else "linear")
    if scaling == "linear" and factors is None:
        return rope | {"rope_type": "linear", "factor": factor}
    if scaling != "none":
        raise ValueError(f"its rope scaling {scaling!r} is not read")
    if factors is None:
        return rope | {"rope_type": "default"}
    if factors.shape != (size // 2,):
        raise ValueError("it does not have one rope factor for each frequency")
    usual = rope | _LLAMA3 | {"rope_type": "llama3", "factor": float(factors.max())}
    if torch.allclose(_llama3_factors(usual, size), factors, rtol=1e-4):
        return usual
    listed = dict.fromkeys(("short_factor", "long_factor"), factors.tolist())  # the one type that takes any factors
    reach = {"original_max_position_embeddings": own["context_length"], "factor": 1.0, "attention_factor": 1.0}
    return rope | listed | reach | {"rope_type": "longrope"}


def _llama3_factors(rope: Mapping[str, Any], size: int) -> Tensor:
    wavelengths = 2 * torch.pi * rope["rope_theta"] ** (torch.arange(0, size, 2, dtype=torch.float64) / size)
    turns, low, high = (
        rope["original_max_position_embeddings"] / wavelengths,
        rope["low_freq_factor"],
        rope["high_freq_factor"],
    )
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return (1 / ((1 - kept) / rope["factor"] + kept)).float()
