"""A tokenizer, to and from GGUF's keys. The file holds the tokens and merges, but only the name of a splitting rule."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedConfig, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from qworkbench.core.errors import CheckpointError

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
SPECIAL = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "sep": "seperator", "mask": "mask"}  # sic
SPACE = "▁"  # SentencePiece's
TEMPLATE_KEY = "tokenizer.chat_template"
# The whole of a tokenizer.json, for a tokenizer that the other keys do not describe. llama.cpp does not read it.
WHOLE_KEY = "tokenizer.huggingface.json"

_ENDINGS, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_WORDS = _ENDINGS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED, _SIGNS = f"{_LEAD}(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
# A rule cuts text into words, inside which tokens merge. Each of its patterns cuts what the one before has left.
RULES = {
    "gpt-2": (_GPT2,),
    "smollm": (r"\p{N}", _GPT2),
    "qwen2": (_WORDS % r"\p{N}",),
    "llama-bpe": (_WORDS % r"\p{N}{1,3}",),
    "qwen35": (_ENDINGS + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + _SPACES,),
    "deepseek-v3": (
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u30ff]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
    ),
    "falcon": (r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"),
    "deepseek-coder": (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}"),
}
# llama.cpp follows these only as far as ASCII's capitals.
CASED_RULES = {
    "tekken": (rf"{_CASED}|\p{{N}}|{_SIGNS}|{_SPACES}",),
    "gpt-4o": (rf"{_CASED}{_ENDINGS}?|\p{{N}}{{1,3}}|{_SIGNS}|{_SPACES}",),
}
_LIKE_LLAMA3 = ("llama3", "llama-v3", "falcon3", "falcon-h1", "midm-2.0", "lfm2", "pixtral")
ALIASES = {
    **dict.fromkeys(("phi-2", "mpt", "olmo", "jais", "gigachat", "mellum", "a.x-4.0", "trillion"), "gpt-2"),
    **dict.fromkeys(("starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"), "smollm"),
    **dict.fromkeys(("deepseek-r1-qwen", "stablelm2", "megrez", "hunyuan"), "qwen2"),
    **dict.fromkeys((*_LIKE_LLAMA3, "dbrx", "smaug-bpe", "chatglm-bpe", "glm4"), "llama-bpe"),
    "llama4": "gpt-4o",
}
# Under these names, a word that is a token is taken whole, even if no merges lead to it; and BOS is the default.
WHOLE_WORDS = ("llama-bpe", *_LIKE_LLAMA3, "tekken")
# llama.cpp has to see these in a reply of Gemma 4's, to find its thoughts and its calls of tools.
SHOWN = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>')
# The rules are told apart by where they cut this.
PROBE = (
    "It'S 12345 o'clock,  7 isn't 3.14!\n\n\tCamelCase(x_1) +=  été 你好/\r\n"
    "ПриветМир नमस्ते 한국어 مرحبا ｆｕｌｌ² 🙂  end  "
)


def tokenizer_conflicts(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> list[str]:
    if _rule(tokenizer) is None:
        known = "the tokenizers of GPT-2, GPT-NeoX, gpt-oss, Llama, Mistral, Gemma, Qwen, DeepSeek, Falcon and SmolLM"
        return [f"gguf is written for {known}, and this one cuts text in another way. Use another format."]
    by_letter = len(tokenizer.tokenize(" the other")) >= len(" the other")  # listing the merges takes seconds
    if by_letter and _rule(tokenizer) != "pieces" and not _merges(tokenizer):
        return ["This tokenizer has no merges, and llama.cpp cannot load such a one. Use another format."]
    # Gemma 3 has a token for pictures even where it has no embedding for it. Such tokens are left out.
    spare = range(getattr(config, "vocab_size", len(tokenizer)), len(tokenizer))
    added, named = tokenizer.added_tokens_decoder, {getattr(tokenizer, f"{name}_token_id") for name in SPECIAL}
    if any(index in named or index not in added or not added[index].special for index in spare):
        return ["The tokenizer has more tokens than the model has embeddings, which gguf refuses. Use another format."]
    return []


def describe_tokenizer(tokenizer: PreTrainedTokenizerBase, rows: int) -> dict[str, Any]:
    """`rows` are those of the embeddings. Each has to have a token, so the spare ones get a placeholder."""
    rule, added = _rule(tokenizer), tokenizer.added_tokens_decoder
    by_id = {index: token for token, index in tokenizer.get_vocab().items()}
    merges = _merges(tokenizer)

    def type_of(index: int) -> int:
        if index not in by_id:
            return UNUSED
        if rule == "pieces" and (index == tokenizer.unk_token_id or re.fullmatch("<0x[0-9A-F]{2}>", by_id[index])):
            return UNKNOWN if index == tokenizer.unk_token_id else BYTE
        if index not in added or (rule == "pieces" and not by_id[index].strip(SPACE)):  # or it would print as it is
            return NORMAL
        return CONTROL if added[index].special and by_id[index] not in SHOWN else USER_DEFINED

    tokens = [by_id.get(index, f"[PAD{index}]") for index in range(rows)]
    keys: dict[str, Any] = {"tokens": tokens, "token_type": [type_of(index) for index in range(rows)]}
    if rule == "pieces":  # llama.cpp makes the merge whose result has the highest score
        scores = {"".join(pair): -float(rank) for rank, pair in reversed(list(enumerate(merges)))}
        keys |= {"model": "llama", "pre": "default", "scores": [scores.get(token, -1e9) for token in tokens]}
        keys["add_space_prefix"] = tokenizer.tokenize("a")[0].startswith(SPACE)
    else:
        model = tokenizer.backend_tokenizer.model
        words = (token for index, token in by_id.items() if index not in added)
        if rule == "llama-bpe" and not model.ignore_merges and any(len(model.tokenize(word)) > 1 for word in words):
            rule = "dbrx"  # the same cuts, but no word is taken whole
        keys |= {"model": "gpt2", "pre": rule, "merges": [" ".join(pair) for pair in merges]}

    ids = {theirs: getattr(tokenizer, f"{ours}_token_id") for ours, theirs in SPECIAL.items()}
    keys |= {f"{name}_token_id": index for name, index in ids.items() if index is not None}
    framed, bare = (tokenizer.encode("a", add_special_tokens=special) for special in (True, False))
    keys |= {"add_bos_token": framed[0] != bare[0], "add_eos_token": framed[-1] != bare[-1]}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | _template_keys(tokenizer.chat_template)


def tokenizer_from(metadata: Mapping[str, Any]) -> PreTrainedTokenizerBase:
    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    special = {
        f"{ours}_token": keys["tokens"][keys[key]]
        for ours, theirs in SPECIAL.items()
        if (key := f"{theirs}_token_id") in keys
    }
    backend = Tokenizer.from_str(metadata[WHOLE_KEY]) if WHOLE_KEY in metadata else backend_from(metadata)
    if max(backend.get_vocab().values()) >= len(keys["tokens"]):
        raise ValueError("its tokenizer has more tokens than it lists")
    named = {name: metadata[f"{TEMPLATE_KEY}.{name}"] for name in metadata.get(f"{TEMPLATE_KEY}s", ())}
    default = metadata.get(TEMPLATE_KEY)
    template = ({"default": default} if default else {}) | named if named else default
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special)


def backend_from(metadata: Mapping[str, Any]) -> Tokenizer:
    """The tokenizer that llama.cpp's keys describe."""
    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    tokens, pieces = keys["tokens"], keys["model"] in ("llama", "gemma4")
    types = keys.get("token_type") or [NORMAL] * len(tokens)
    vocabulary = {token: index for index, token in enumerate(tokens) if token != f"[PAD{index}]"}
    if keys["model"] not in ("gpt2", "llama", "gemma4"):
        raise ValueError(f"its tokenizer is of the kind {keys['model']!r}, which is not read")
    unknown = tokens[keys["unknown_token_id"]] if "unknown_token_id" in keys else None
    backend = _pieces(vocabulary, keys, unknown) if pieces else _byte_level(vocabulary, keys)
    # llama.cpp goes by the model's name to strip the spaces after Phi-3's special tokens.
    strips = any(word in str(metadata.get("general.name")).lower() for word in ("phi-3", "phi3"))
    plain = ("<unk>", "<s>", "<|endoftext|>")
    backend.add_tokens(
        [
            AddedToken(token, special=kind != USER_DEFINED, normalized=False, rstrip=strips and token not in plain)
            for token, kind in zip(tokens, types, strict=True)
            if kind in (UNKNOWN, CONTROL, USER_DEFINED) and token in vocabulary
        ]
    )
    adds_bos = keys.get("add_bos_token", pieces or keys.get("pre") in WHOLE_WORDS)
    before, after = ([end] if adds else [] for end, adds in (("bos", adds_bos), ("eos", keys.get("add_eos_token"))))
    if ids := {end: keys[f"{end}_token_id"] for end in before + after}:
        marks = [{"id": end, "ids": [index], "tokens": [tokens[index]]} for end, index in ids.items()]
        backend.post_processor = processors.TemplateProcessing(single=[*before, "$A", *after], special_tokens=marks)
    return backend


def _merges(tokenizer: PreTrainedTokenizerBase) -> list[list[str]]:
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in merges]


def _template_keys(templates: Any) -> dict[str, Any]:
    named = dict(templates) if isinstance(templates, Mapping) else {"default": templates}
    keys = {TEMPLATE_KEY: default} if (default := named.pop("default", None)) else {}
    keys |= {f"{TEMPLATE_KEY}.{name}": template for name, template in named.items()}
    return keys | ({f"{TEMPLATE_KEY}s": [*named]} if named else {})


def _rule(tokenizer: PreTrainedTokenizerBase) -> str | None:
    """The name of the rule that cuts text as this tokenizer does, or "pieces" for SentencePiece's way."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or not isinstance(backend.model, models.BPE):
        return None
    normalized = backend.normalizer.normalize_str(PROBE) if backend.normalizer else PROBE
    if backend.model.byte_fallback:
        return "pieces" if normalized.replace(SPACE, " ").removeprefix(" ") == PROBE else None
    if backend.pre_tokenizer is None or normalized != PROBE:
        return None
    cuts = backend.pre_tokenizer.pre_tokenize_str(PROBE)
    return next((name for name in RULES | CASED_RULES if _splitter(name).pre_tokenize_str(PROBE) == cuts), None)


def _splitter(rule: str) -> Any:
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in (RULES | CASED_RULES)[rule]]
    return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def _byte_level(vocabulary: dict[str, int], keys: Mapping[str, Any]) -> Tokenizer:
    named = keys.get("pre") or "default"
    if named == "default":
        raise CheckpointError(
            "The GGUF file does not say by which rule its tokenizer splits text, and a guess would give wrong tokens.",
            "Load the model's original instead, or name the rule with `gguf-new-metadata --pre-tokenizer`.",
        )
    if (rule := ALIASES.get(named, named)) not in RULES | CASED_RULES:
        raise CheckpointError(
            f"The GGUF file's tokenizer splits text by the rule {named!r}, which is not known here.",
            "Load the model's original instead, from its safetensors files.",
        )
    backend = Tokenizer(models.BPE(vocabulary, _listed_merges(vocabulary, keys), ignore_merges=named in WHOLE_WORDS))
    backend.pre_tokenizer, backend.decoder = _splitter(rule), decoders.ByteLevel()
    if named in ("qwen2", "qwen35", "deepseek-r1-qwen"):  # Qwen's own tokenizer does so, though llama.cpp does not
        backend.normalizer = normalizers.NFC()
    return backend


def _listed_merges(vocabulary: dict[str, int], keys: Mapping[str, Any]) -> list[Any]:
    merges = [tuple(merge.split(" ")) for merge in keys["merges"]]
    if not all(len(pair) == 2 and {*pair, "".join(pair)} <= vocabulary.keys() for pair in merges):
        raise ValueError("one of its merges is not among its tokens")
    return merges


def _scored_merges(vocabulary: dict[str, int], scores: Sequence[float]) -> list[Any]:
    """SentencePiece lists no merges: any two tokens that spell a third may join, the highest score first."""
    return [
        (token[:cut], token[cut:])
        for token in sorted(vocabulary, key=lambda token: -scores[vocabulary[token]])
        for cut in range(1, min(len(token), 64))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]


def _pieces(vocabulary: dict[str, int], keys: Mapping[str, Any], unknown: str | None) -> Tokenizer:
    is_scored = keys["model"] == "llama"
    merges = _scored_merges(vocabulary, keys["scores"]) if is_scored else _listed_merges(vocabulary, keys)
    prefixed = is_scored and keys.get("add_space_prefix", True)
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    prefix, strip = ([normalizers.Prepend(SPACE)], [decoders.Strip(" ", 1, 0)]) if prefixed else ([], [])
    backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
    backend.decoder = decoders.Sequence(
        [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    )
    return backend
