"""A model's config, to and from GGUF's keys, by its family's record; and what llama.cpp would get wrong in it."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig

from qworkbench.formats.gguf.families import FAMILIES, Family
from qworkbench.formats.gguf.traits import KV_HEADS, Shapes, head_size, head_size_in

ARCHITECTURES = [*dict.fromkeys(family.architecture for family in FAMILIES)]
PREDICTING_KEY = "nextn_predict_layers"  # so many of a file's blocks predict further tokens, and are not run
_SIZES = ("embedding_length", "block_count", "context_length")


def family_of(config: PreTrainedConfig) -> Family:
    """That of its language model. Raises StopIteration if there is none, which `architecture_conflicts` says first."""
    text = config.get_text_config()
    return next(family for family in FAMILIES if family.name == text.model_type and family.when(text))


def architecture_conflicts(config: PreTrainedConfig, tied: bool) -> list[str]:
    text, names = config.get_text_config(), [*dict.fromkeys(family.name for family in FAMILIES)]
    if text.model_type not in names:
        return [f"gguf is written for {', '.join(names)}, and not for {text.model_type}. Use another format."]
    family = family_of(text)
    causes = [
        f"takes {setting}={usual[0]!r} for granted, and the model has {setting}={getattr(text, setting)!r}"
        for setting, usual in _assumed(family, text).items()
        if getattr(text, setting) not in usual
    ]
    causes += [words for trait in family.traits for words, wrong in trait.limits(text).items() if wrong]
    causes += family.rope.limits(text) if family.rope else ()
    if family.tied not in (None, tied):
        causes.append("needs a head of its own" if tied else "takes the embeddings for the head")
    return [f"llama.cpp would run this {family.name} wrongly: it {cause}. Use another format." for cause in causes]


def architecture_notices(config: PreTrainedConfig) -> list[str]:
    rope = family_of(config).rope
    return [*rope.notices(config.get_text_config())] if rope else []


def describe(config: PreTrainedConfig) -> dict[str, Any]:
    family, text = family_of(config), config.get_text_config()
    keys = family.rope.keys(text, head_size(text)) if family.rope else {}
    for trait in family.traits:
        keys |= {key: getattr(text, setting) for key, setting in trait.keys.items()} | trait.write(text)
    keys["vocab_size"] = text.vocab_size
    return {f"{family.architecture}.{key}": value for key, value in keys.items() if value is not None}


def rope_tensors(config: PreTrainedConfig) -> dict[str, Tensor]:
    rope, text = family_of(config).rope, config.get_text_config()
    return rope.tensors(text, head_size(text)) if rope else {}


def config_from(metadata: Mapping[str, Any], shapes: Shapes, factors: Mapping[str, Tensor]) -> PreTrainedConfig:
    """`shapes` are those of the file's tensors, and `factors` its rope's. Raises KeyError or ValueError."""
    own = _own_keys(metadata, shapes)
    alike = [family for family in FAMILIES if family.architecture == metadata["general.architecture"]]
    routed = (f for f in alike if any("expert_count" in trait.keys for trait in f.traits))
    family = next(routed, alike[0]) if own.get("expert_count") else alike[0]
    settings: dict[str, Any] = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    settings |= {"vocab_size": shapes["token_embd.weight"][0], "tie_word_embeddings": "output.weight" not in shapes}
    rope: dict[str, Any] = {}
    for trait in family.traits:
        own = {**trait.defaults, **own}
        settings |= {setting: own[key] for key, setting in trait.keys.items()} | trait.read(own, shapes)
        rope |= settings.pop("rope_parameters", {})
    if family.rope:
        size = settings.get("qk_rope_head_dim") or head_size_in(own)
        settings["rope_parameters"] = family.rope.read(own, size, factors) | rope
    if "layers_block_type" in settings:  # its length is the number of blocks
        del settings["num_hidden_layers"]
    unassuming = AutoConfig.for_model(family.name, **copy.deepcopy(settings))
    assumed = {
        name: usual[0] for name, usual in _assumed(family, unassuming).items() if getattr(unassuming, name) not in usual
    }
    return AutoConfig.for_model(family.name, **settings | assumed)


def _assumed(family: Family, config: PreTrainedConfig) -> dict[str, tuple[Any, ...]]:
    """The values that each setting may have. The first is the usual one."""
    return {
        setting: usual if isinstance(usual, tuple) else (usual,)
        for trait in family.traits
        for setting, usual in trait.assumes(config).items()
        if hasattr(config, setting)
    }


def _own_keys(metadata: Mapping[str, Any], shapes: Shapes) -> dict[str, Any]:
    """Without the architecture's name before each. Counts that would take long to build are checked first."""
    prefix = f"{metadata['general.architecture']}."
    own = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    # A float32 has seven digits; the rest would only make the config differ from its original's.
    own = {key: float(f"{value:.7g}") if isinstance(value, float) else value for key, value in own.items()}
    heads = own["attention.head_count"]
    if not all(type(own[key]) is int and own[key] > 0 for key in _SIZES) or type(heads) is not int:
        raise ValueError("one of its sizes is not a positive number")
    if own["block_count"] > len(shapes):
        raise ValueError("it has more blocks than tensors")
    if (experts := own.get("expert_count")) and not any(len(s) == 3 and s[0] == experts for s in shapes.values()):
        raise ValueError(f"none of its tensors holds {experts} experts")
    return {KV_HEADS: heads, **own, "block_count": own["block_count"] - own.get(PREDICTING_KEY, 0)}
