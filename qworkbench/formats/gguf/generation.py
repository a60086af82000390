"""A generation config, to and from GGUF's keys: where a reply stops, and how it is sampled."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import GenerationConfig

from qworkbench.core.errors import some
from qworkbench.inference.generation import stop_ids
from qworkbench.models.loaded import LoadedModel

GENERATION_KEY = "qworkbench.generation_config"
SAMPLING = "general.sampling."
SAMPLING_KEYS: dict[str, tuple[str, type]] = {
    "temperature": ("temp", float),
    "repetition_penalty": ("penalty_repeat", float),
    **{name: (name, int) for name in ("top_k", "penalty_last_n", "mirostat")},
    **{name: (name, float) for name in ("top_p", "min_p", "mirostat_tau", "mirostat_eta")},
    **{name: (name, float) for name in ("xtc_probability", "xtc_threshold")},
}
# What transformers samples with where a model says nothing. llama.cpp has other defaults, and another order.
UNSAID = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}
SEQUENCE = "penalties;dry;top_n_sigma;temperature;top_k;top_p;min_p;typ_p;xtc"
# These have keys of their own, or do not change which token comes next.
_NOT_SAMPLING = ("_token_id", "do_sample", "_version", "_model_config", "cache", "output_", "return_", "max_length")

# llama.cpp stops at tokens of these names by itself.
STOPS_BY_NAME = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>"),
    *("<end_of_turn>", "<end_of_utterance>", "<EOT>", "_<EOT>"),
)
HARMONY_STOPS = ("<|return|>", "<|call|>")
# It also stops at three of the tokens for filling in code. It finds them by these names, unless a key gives them.
FILL_IN_KEYS = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
ALL_STOPS_KEY = "tokenizer.ggml.eos_token_ids"  # Ollama's own engine reads this, and llama.cpp does not


def describe_generation(loaded: LoadedModel, tokenizer_keys: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The keys, and notices of what they have no place for."""
    generation, tokens = loaded.model.generation_config, tokenizer_keys["tokenizer.ggml.tokens"]
    stops = [stop for stop in stop_ids(loaded) if 0 <= stop < len(tokens)]
    places, unplaced = _stop_places(stops, loaded.tokenizer.eos_token_id, tokens)
    keys: dict[str, Any] = {f"tokenizer.ggml.{place}_token_id": stop for place, stop in places.items()}
    keys |= {ALL_STOPS_KEY: stops} if stops else {}
    keys |= {SAMPLING + key: value for key, value in _sampling(generation, loaded.context).items()}
    keys[GENERATION_KEY] = generation.to_json_string()

    notices = []
    if unplaced:
        notices.append(
            f"GGUF has no key left for the stop tokens {some([repr(tokens[stop]) for stop in unplaced], 8)}, so "
            "llama.cpp writes on past them. Give them to it as stop strings."
        )
    said = [name for name, value in generation.to_diff_dict().items() if value not in (None, 0, 1, [])]
    if lost := [name for name in said if name not in SAMPLING_KEYS and not any(w in name for w in _NOT_SAMPLING)]:
        notices.append(f"GGUF has no key for {some(lost, 12)} of the generation config, which only qw.load will read.")
    return keys, notices


def generation_from(metadata: Mapping[str, Any]) -> GenerationConfig:
    if GENERATION_KEY in metadata:
        return GenerationConfig.from_dict(json.loads(metadata[GENERATION_KEY]))
    bos, *stops = (metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("bos", "eos", "eot", "eom"))
    tokens = metadata.get("tokenizer.ggml.tokens", ())
    # In gpt-oss, <|end|> closes a message, and the reply goes on.
    names = {*STOPS_BY_NAME, *(HARMONY_STOPS if {*HARMONY_STOPS} <= {*tokens} else ["<|end|>"])}
    named = (place for place, token in enumerate(tokens) if token in names)
    stops = [stop for stop in dict.fromkeys([*stops, *metadata.get(ALL_STOPS_KEY, named)]) if stop is not None]
    settings = {
        setting: kind(float(f"{metadata[SAMPLING + key]:.7g}"))  # a float32 has seven digits
        for setting, (key, kind) in SAMPLING_KEYS.items()
        if SAMPLING + key in metadata
    }
    if settings.get("temperature") == 0:
        settings = {name: value for name, value in settings.items() if name not in UNSAID} | {"do_sample": False}
    elif settings.keys() & UNSAID:
        settings["do_sample"] = True
    return GenerationConfig(bos_token_id=bos, eos_token_id=stops or None, **settings)


def _stop_places(stops: Sequence[int], eos: int | None, tokens: Sequence[str]) -> tuple[dict[str, int], list[int]]:
    """By the key's short name, the stop token that it gives; and the stop tokens for which no key is left."""
    places = {"eos": stops[0] if eos is None else eos} if stops else {}
    waiting = [stop for stop in stops if stop != places["eos"]]
    for place, names in FILL_IN_KEYS.items():
        if own := [stop for stop in waiting if tokens[stop] in names]:
            places[place] = own[0]
            waiting.remove(own[0])
    unknown = [stop for stop in waiting if tokens[stop] not in STOPS_BY_NAME]
    # Readers that know no names are served too, where there is room.
    places |= zip(("eot", "eom"), [*unknown, *(stop for stop in waiting if stop not in unknown)], strict=False)
    # A model that has a token for filling in code needs that key itself.
    spare = [place for place, names in FILL_IN_KEYS.items() if not any(name in tokens for name in names)]
    return places | dict(zip(spare, unknown[2:], strict=False)), unknown[2 + len(spare) :]


def _sampling(generation: GenerationConfig, context: int | None) -> dict[str, Any]:
    settings = {name: value for name in SAMPLING_KEYS if (value := getattr(generation, name, None)) is not None}
    if generation.do_sample:
        settings = UNSAID | settings
    elif generation.do_sample is False:
        settings["temperature"] = 0
    if settings.get("repetition_penalty", 1) != 1:  # transformers looks back over the whole text, llama.cpp 64 tokens
        settings.setdefault("penalty_last_n", context or -1)
    keys = {key: kind(settings[name]) for name, (key, kind) in SAMPLING_KEYS.items() if name in settings}
    return keys | ({"sequence": SEQUENCE} if generation.do_sample else {})
