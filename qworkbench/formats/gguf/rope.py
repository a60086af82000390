"""Rope's settings, to and from GGUF's keys and its tensors of factors."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

FACTORS, LONG, SHORT = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"
FULL, SLIDING = "full_attention", "sliding_attention"
STILL = 1e30  # a frequency that is divided by this does not turn
_BETAS = {"beta_fast": 32.0, "beta_slow": 1.0}
_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
_REACH, _REACH_KEY = "original_max_position_embeddings", "rope.scaling.original_context_length"


@dataclass(frozen=True)
class Rope:
    """What llama.cpp's rope can do in one family.

    types: the kinds of scaling, by transformers' names. partial: whether it can turn only part of each head.
    sliding_base: where blocks with a sliding window have a rope of their own, the base that a file need not give.
    log_unit: where a key holds YaRN's `mscale_all_dim`, what that is multiplied by.
    """

    types: tuple[str, ...] = ("linear", "yarn")
    partial: bool = False
    sliding_base: float | None = None
    log_unit: float | None = None

    def limits(self, config: PreTrainedConfig) -> Iterator[str]:
        rope = _main(config)
        if (kind := rope["rope_type"]) not in ("default", *self.types):
            yield f"has no rope of the type {kind!r} for it"
        if not self.partial and kind != "proportional" and rope.get("partial_rotary_factor", 1) != 1:
            yield "turns the whole of each head, whatever partial_rotary_factor says"
        if kind == "proportional" and rope.get("factor", 1) != 1:
            yield "does not scale a proportional rope"
        if kind == "yarn" and any((rope.get(name) or usual) != usual for name, usual in _BETAS.items()):
            yield "takes YaRN's beta_fast=32 and beta_slow=1 for granted"
        if config.rope_parameters.get(SLIDING, {}).get("rope_type", "default") != "default":
            yield "does not scale the rope of blocks with a sliding window"

    def notices(self, config: PreTrainedConfig) -> Iterator[str]:
        rope = _main(config)
        if rope["rope_type"] == "yarn" and not rope.get("truncate", True):
            yield "llama.cpp rounds the ends of YaRN's ramp to whole frequencies, and this model does not."
        if rope["rope_type"] == "longrope" and rope["long_factor"] != rope["short_factor"]:
            yield (
                f"llama.cpp uses LongRoPE's long factors whenever its context (-c) is over {rope[_REACH]:,} tokens. "
                "transformers uses them only once a text is that long."
            )

    def keys(self, config: PreTrainedConfig, head_size: int) -> dict[str, Any]:
        rope = _main(config)
        keys: dict[str, Any] = {"rope.dimension_count": _turned(rope, head_size)}
        keys["rope.freq_base"], kind = float(rope["rope_theta"]), rope["rope_type"]
        if self.sliding_base:
            keys["rope.freq_base_swa"] = float(config.rope_parameters[SLIDING]["rope_theta"])
        if kind in ("linear", "yarn", "longrope"):
            keys["rope.scaling.type"] = kind
        if kind in ("linear", "yarn"):
            keys["rope.scaling.factor"] = _factor(config, rope)
        if _REACH in rope and kind != "llama3":
            keys[_REACH_KEY] = rope[_REACH]
        if kind == "yarn" and self.log_unit and rope.get("mscale") and rope.get("mscale_all_dim") == rope["mscale"]:
            keys["rope.scaling.yarn_log_multiplier"] = self.log_unit * rope["mscale"]
        if kind in ("yarn", "longrope"):
            gain = _gain(config, rope) / self._their_gain(keys)
            keys |= {} if math.isclose(gain, 1) else {"rope.scaling.attn_factor": gain}
        return keys

    def tensors(self, config: PreTrainedConfig, head_size: int) -> dict[str, Tensor]:
        rope = _main(config)
        if rope["rope_type"] == "llama3":
            return {FACTORS: _llama3_factors(rope, head_size)}
        if rope["rope_type"] == "longrope":
            listed = {LONG: rope["long_factor"], SHORT: rope["short_factor"]}
            return {name: torch.tensor(factors, dtype=torch.float32) for name, factors in listed.items()}
        if "proportional" in self.types:
            turning = int(rope.get("partial_rotary_factor", 1) * head_size // 2)
            return {FACTORS: torch.where(torch.arange(head_size // 2) < turning, 1.0, STILL).float()}
        return {}

    def read(self, own: Mapping[str, Any], head_size: int, factors: Mapping[str, Tensor]) -> dict[str, Any]:
        """A config's `rope_parameters`. Raises KeyError or ValueError."""
        size = own.get("rope.dimension_count", head_size)
        if size % 2 or not 0 < size <= head_size or (size < head_size and not self.partial):
            raise ValueError("its rope turns only part of each head")
        if any(each.shape != (size // 2,) for each in factors.values()):
            raise ValueError("it does not have one rope factor for each frequency")
        rope = {"rope_theta": own.get("rope.freq_base", 10000.0)}
        rope |= {"partial_rotary_factor": size / head_size} if self.partial else {}
        rope |= self._scaling(own, rope, size, factors)
        if not self.sliding_base:
            return rope
        sliding = {"rope_type": "default", "rope_theta": own.get("rope.freq_base_swa", self.sliding_base)}
        return {FULL: rope, SLIDING: sliding}

    def _scaling(
        self, own: Mapping[str, Any], rope: Mapping[str, Any], size: int, factors: Mapping[str, Tensor]
    ) -> dict[str, Any]:
        # Older files name no type, which llama.cpp takes for linear. To it, a factor of 0 is none.
        factor = own.get("rope.scaling.factor", own.get("rope.scale_linear")) or 1.0
        kind = own.get("rope.scaling.type", "none" if factor == 1 else "linear")
        reach, gain = own.get(_REACH_KEY, own["context_length"]), own.get("rope.scaling.attn_factor", 1.0)
        if kind == "linear" and not factors:
            return {"rope_type": "linear", "factor": factor}
        if kind == "yarn" and not factors:
            yarn = {"rope_type": "yarn", "factor": factor, _REACH: reach}
            if self.log_unit and (logarithm := own.get("rope.scaling.yarn_log_multiplier")):
                yarn |= dict.fromkeys(("mscale", "mscale_all_dim"), round(logarithm / self.log_unit, 6))
            return yarn | ({} if gain == 1 else {"attention_factor": gain * self._their_gain(own)})
        if kind not in ("none", "longrope"):
            raise ValueError(f"its rope scaling {kind!r} is not read")
        if not factors:
            return {"rope_type": "default"}
        if FACTORS in factors and "proportional" in self.types:
            return {"rope_type": "proportional", "partial_rotary_factor": 2 * int((factors[FACTORS] == 1).sum()) / size}
        if FACTORS in factors:
            usual = _LLAMA3 | {"rope_type": "llama3", "factor": float(factors[FACTORS].max())}
            if torch.allclose(_llama3_factors({**rope, **usual}, size), factors[FACTORS], rtol=1e-4):
                return usual
        # This is the one type that takes any factors.
        long, short = (factors[name if name in factors else FACTORS].tolist() for name in (LONG, SHORT))
        scaled = {_REACH: reach, "factor": own["context_length"] / reach, "attention_factor": gain}
        return {"rope_type": "longrope", "long_factor": long, "short_factor": short, **scaled}

    def _their_gain(self, keys: Mapping[str, Any]) -> float:
        """What llama.cpp multiplies queries and keys by, before its `attn_factor`."""
        if keys.get("rope.scaling.type") != "yarn" or (self.log_unit and keys.get("rope.scaling.yarn_log_multiplier")):
            return 1.0
        return _yarn_gain(keys["rope.scaling.factor"])


def _main(config: PreTrainedConfig) -> dict[str, Any]:
    return {"rope_type": "default", **config.rope_parameters.get(FULL, config.rope_parameters)}


def _turned(rope: Mapping[str, Any], head_size: int) -> int:
    return head_size if rope["rope_type"] == "proportional" else int(head_size * rope.get("partial_rotary_factor", 1))


def _factor(config: PreTrainedConfig, rope: Mapping[str, Any]) -> float:
    return float(rope.get("factor") or config.max_position_embeddings / rope[_REACH])


def _gain(config: PreTrainedConfig, rope: Mapping[str, Any]) -> float:
    """What transformers multiplies queries and keys by."""
    factor = _factor(config, rope)
    if rope.get("attention_factor"):
        return float(rope["attention_factor"])
    if rope["rope_type"] == "longrope":
        return math.sqrt(1 + math.log(max(factor, 1)) / math.log(rope[_REACH]))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return _yarn_gain(factor, rope["mscale"]) / _yarn_gain(factor, rope["mscale_all_dim"])
    return _yarn_gain(factor)


def _yarn_gain(factor: float, mscale: float = 1.0) -> float:
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def _llama3_factors(rope: Mapping[str, Any], size: int) -> Tensor:
    """Llama 3 divides its slow frequencies by a factor, leaves the fast ones, and blends those between."""
    wavelengths = 2 * torch.pi * rope["rope_theta"] ** (torch.arange(0, size, 2, dtype=torch.float64) / size)
    turns, low, high = rope[_REACH] / wavelengths, rope["low_freq_factor"], rope["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return (1 / ((1 - kept) / rope["factor"] + kept)).float()
