"""A tokenizer, to and from GGUF's keys. The file holds the tokens and merges, but only the name of a splitting rule."""

import json
import re
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedConfig, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from qworkbench.errors import warn

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
SPECIAL = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
SPACE = "▁"  # SentencePiece's
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
RULES = {"gpt-2": None, "smollm": None, "qwen2": _WORDS % r"\p{N}", "llama-bpe": _WORDS % r"\p{N}{1,3}"}
ALIASES = {"llama3": "llama-bpe", "llama-v3": "llama-bpe", "smaug-bpe": "llama-bpe", "deepseek-r1-qwen": "qwen2"}
# The rules are told apart by where they cut this.
PROBE = "It'S 12345 o'clock,  7 isn't 3.14!\n\n\tCamelCase(x_1) +=  été 你好/\r\n  end  "


def tokenizer_conflicts(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> list[str]:
    if _rule(tokenizer) is None:
        known = "the tokenizers of GPT-2, SmolLM, Qwen2, Llama 2 and Llama 3"
        return [f"gguf is written for {known}, and this one cuts text in another way. Use another format."]
    if len(tokenizer) > getattr(config, "vocab_size", len(tokenizer)):
        return ["The tokenizer has more tokens than the model has embeddings, which gguf refuses. Use another format."]
    return []


def describe_tokenizer(tokenizer: PreTrainedTokenizerBase, rows: int, stops: list[int]) -> dict[str, Any]:
    """`rows` are those of the embeddings. Each has to have a token, so the spare ones get a placeholder."""
    rule, added = _rule(tokenizer), tokenizer.added_tokens_decoder
    by_id = {index: token for token, index in tokenizer.get_vocab().items()}
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in merges]

    def type_of(index: int) -> int:
        if index not in by_id:
            return UNUSED
        if rule == "pieces" and (index == tokenizer.unk_token_id or re.fullmatch("<0x[0-9A-F]{2}>", by_id[index])):
            return UNKNOWN if index == tokenizer.unk_token_id else BYTE
        return NORMAL if index not in added else CONTROL if added[index].special else USER_DEFINED

    tokens = [by_id.get(index, f"[PAD{index}]") for index in range(rows)]
    keys: dict[str, Any] = {"tokens": tokens, "token_type": [type_of(index) for index in range(rows)]}
    if rule == "pieces":  # llama.cpp makes the merge whose result has the highest score
        scores = {"".join(pair): -float(rank) for rank, pair in reversed(list(enumerate(merges)))}
        keys |= {"model": "llama", "pre": "default", "scores": [scores.get(token, -1e9) for token in tokens]}
        keys["add_space_prefix"] = tokenizer.tokenize("a")[0].startswith(SPACE)
    else:
        keys |= {"model": "gpt2", "pre": rule, "merges": [" ".join(pair) for pair in merges]}

    ids = {theirs: getattr(tokenizer, f"{ours}_token_id") for ours, theirs in SPECIAL.items()}
    ids["eos"] = next(iter(stops), None) if ids["eos"] is None else ids["eos"]
    ids |= zip(("eot", "eom"), (stop for stop in stops if stop != ids["eos"]), strict=False)
    keys |= {f"{name}_token_id": index for name, index in ids.items() if index is not None}
    framed, bare = (tokenizer.encode("a", add_special_tokens=special) for special in (True, False))
    keys |= {"add_bos_token": framed[0] != bare[0], "add_eos_token": framed[-1] != bare[-1]}
    template = tokenizer.chat_template
    template = template.get("default") if isinstance(template, Mapping) else template
    described = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return described | ({"tokenizer.chat_template": template} if template else {})


def tokenizer_from(metadata: Mapping[str, Any]) -> PreTrainedTokenizerBase:
    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    tokens, pieces = keys["tokens"], keys["model"] == "llama"
    types = keys.get("token_type") or [NORMAL] * len(tokens)
    vocabulary = {token: index for index, token in enumerate(tokens) if token != f"[PAD{index}]"}
    special = {
        f"{ours}_token": tokens[keys[key]] for ours, theirs in SPECIAL.items() if (key := f"{theirs}_token_id") in keys
    }
    if keys["model"] not in ("gpt2", "llama"):
        raise ValueError(f"its tokenizer is of the kind {keys['model']!r}, which is not read")
    backend = _pieces(vocabulary, keys, special.get("unk_token")) if pieces else _byte_level(vocabulary, keys)
    backend.add_tokens(
        [
            AddedToken(token, special=kind != USER_DEFINED, normalized=False)
            for token, kind in zip(tokens, types, strict=True)
            if kind in (UNKNOWN, CONTROL, USER_DEFINED) and token in vocabulary
        ]
    )
    adds_bos = keys.get("add_bos_token", pieces or ALIASES.get(keys.get("pre", ""), keys.get("pre")) == "llama-bpe")
    before, after = ([end] if adds else [] for end, adds in (("bos", adds_bos), ("eos", keys.get("add_eos_token"))))
    if before or after:
        marks = [
            {"id": end, "ids": [keys[f"{end}_token_id"]], "tokens": [special[f"{end}_token"]]} for end in before + after
        ]
        backend.post_processor = processors.TemplateProcessing(single=[*before, "$A", *after], special_tokens=marks)
    template = metadata.get("tokenizer.chat_template")
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special)


def _rule(tokenizer: PreTrainedTokenizerBase) -> str | None:
    """The name of the rule that cuts text as this tokenizer does, or "pieces" for SentencePiece's way."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or not isinstance(backend.model, models.BPE):
        return None
    if backend.model.byte_fallback:
        return "pieces"
    if backend.pre_tokenizer is None or (backend.normalizer and backend.normalizer.normalize_str(PROBE) != PROBE):
        return None
    cuts = backend.pre_tokenizer.pre_tokenize_str(PROBE)
    return next((name for name in RULES if _splitter(name).pre_tokenize_str(PROBE) == cuts), None)


def _splitter(rule: str) -> Any:
    pattern = RULES[rule]
    first: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] if rule == "smollm" else []
    first += [pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []
    return pre_tokenizers.Sequence([*first, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern)])


def _byte_level(vocabulary: dict[str, int], keys: Mapping[str, Any]) -> Tokenizer:
    named = keys.get("pre", "default")
    if (rule := ALIASES.get(named, named)) not in RULES:
        warn([f"The splitting rule {named!r} is not known here, so GPT-2's is used. Some text may be cut wrongly."])
        rule = "gpt-2"
    merges = [tuple(merge.split(" ")) for merge in keys["merges"]]
    if not all(len(pair) == 2 and {*pair, "".join(pair)} <= vocabulary.keys() for pair in merges):
        raise ValueError("one of its merges is not among its tokens")
    backend = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=rule == "llama-bpe"))
    backend.pre_tokenizer, backend.decoder = _splitter(rule), decoders.ByteLevel()
    if rule == "qwen2":
        backend.normalizer = normalizers.NFC()
    return backend


def _pieces(vocabulary: dict[str, int], keys: Mapping[str, Any], unknown: str | None) -> Tokenizer:
    """SentencePiece lists no merges: any two tokens that spell a third may join, the highest score first."""
    scores, prefixed = keys["scores"], keys.get("add_space_prefix", True)
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(vocabulary, key=lambda token: -scores[vocabulary[token]])
        for cut in range(1, min(len(token), 64))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    prefix, strip = ([normalizers.Prepend(SPACE)], [decoders.Strip(" ", 1, 0)]) if prefixed else ([], [])
    backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
    backend.decoder = decoders.Sequence(
        [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    )
    return backend
