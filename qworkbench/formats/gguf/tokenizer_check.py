"""Choose the keys with which llama.cpp cuts text as the model's tokenizer does, and find where it still differs."""

import json
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from qworkbench.core.errors import CheckpointError
from qworkbench.data.builtin import read_builtin
from qworkbench.formats.gguf.vocabulary import (
    CASED_RULES,
    PROBE,
    TEMPLATE_KEY,
    WHOLE_KEY,
    backend_from,
    describe_tokenizer,
)

PREFIX_KEY = "tokenizer.ggml.add_space_prefix"
SENTENCES = (
    "The city isn't far: 12,345 steps, or 3.14 km.",
    "Größe, été, mañana, Việt Nam. Привет, мир! Γειά σου.",  # noqa: RUF001
    "你好，世界。こんにちは。안녕하세요.",  # noqa: RUF001
    "مرحبا بالعالم. שלום עולם. नमस्ते दुनिया। สวัสดี 🙂👍🏽",
    "def f(x_1):\n\treturn x_1 ** 2\n\n    # done\r\n",
    PROBE,
)
CHATS = (("user",), ("system", "user"), ("user", "assistant", "user", "assistant", "user"))
MOST_SPECIAL_TOKENS = 512


def fitted_tokenizer(tokenizer: PreTrainedTokenizerBase, rows: int) -> tuple[dict[str, Any], list[str]]:
    """The keys, and a notice for each difference that no key can mend. Raises if ordinary text is cut wrongly."""
    keys, chats = describe_tokenizer(tokenizer, rows), _chats(tokenizer)
    theirs, lead = _as_llama_cpp(keys), ""

    def differs(text: str, backend: Tokenizer, before: str = "") -> bool:
        return backend.encode(before + text, add_special_tokens=False).ids != _ids(tokenizer, text)

    texts = [*SENTENCES, read_builtin(True)[:4000].strip()]
    if wrong := next((text for text in texts if differs(text, theirs)), None):
        raise CheckpointError(
            f"llama.cpp would cut text such as {wrong[:40]!r} into other tokens than the model's tokenizer does.",
            "Use another format.",
        )

    # llama.cpp puts SentencePiece's space after every special token too, or nowhere. Many models have it only at the
    # start of a text. Their chats come out right with none, if the template itself writes any that is needed.
    notices = []
    if keys.get(PREFIX_KEY) and any(differs(chat, theirs) for chat in chats):
        bare = _as_llama_cpp(keys | {PREFIX_KEY: False})
        for space in ("", " "):
            if not any(differs(chat, bare, space) for chat in chats):
                keys, theirs, lead = _with_opening(keys, space) | {PREFIX_KEY: False}, bare, space
                notices.append(
                    "GGUF cannot say that this tokenizer puts a space before a text but not after a special token. "
                    "Chats are cut as the model expects. In llama.cpp, begin a plain prompt with a space."
                )
                break

    # Where the space has gone, the start of a text has been spoken of already.
    marked = [*_around_special_tokens(tokenizer, rows)] if not notices else []
    misread = next((chat for chat in chats if differs(chat, theirs, lead)), None)
    if example := misread or next((text for text in marked if differs(text, theirs)), None):
        notices.append(
            f"llama.cpp cuts {'chats' if misread else 'text beside special tokens'} such as {example[:60]!r} into "
            "other tokens than the model's tokenizer does, and GGUF has no key that would mend it. "
            "qw.load and the other formats keep the tokenizer as it is."
        )
    if notices or differs(" a", theirs) or differs("  a", theirs):
        whole = json.loads(tokenizer.backend_tokenizer.to_str())
        whole["added_tokens"] = [token for token in whole["added_tokens"] if token["id"] < rows]
        keys[WHOLE_KEY] = json.dumps(whole, ensure_ascii=False, separators=(",", ":"))
    return keys, [*notices, *_other_differences(tokenizer, keys, chats)]


def _as_llama_cpp(keys: Mapping[str, Any]) -> Tokenizer:
    backend = backend_from(keys)
    if keys["tokenizer.ggml.model"] == "gpt2":
        backend.normalizer = None
    return backend


def _ids(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False).input_ids


def _chats(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Those of `CHATS` that the model's template takes, as it writes them."""
    chats = []
    for roles in CHATS if tokenizer.chat_template else ():
        messages = [{"role": role, "content": text.strip()} for role, text in zip(roles, SENTENCES, strict=False)]
        with suppress(Exception):  # a template is a program, and raises what it likes
            chats.append(str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)))
    return chats


def _around_special_tokens(tokenizer: PreTrainedTokenizerBase, rows: int) -> Iterator[str]:
    for token in [token for index, token in tokenizer.added_tokens_decoder.items() if index < rows][
        :MOST_SPECIAL_TOKENS
    ]:
        yield from (f"{token.content}user: the city{token.content}", f"the {token.content} city{token.content}\n")


def _with_opening(keys: Mapping[str, Any], space: str) -> dict[str, Any]:
    """Every chat template begins by writing `space`."""
    templates = [key for key in keys if f"{key}.".startswith(f"{TEMPLATE_KEY}.")] if space else []
    return {**keys, **{key: f"{{{{ {space!r} }}}}{keys[key]}" for key in templates}}


def _other_differences(
    tokenizer: PreTrainedTokenizerBase, keys: Mapping[str, Any], chats: Sequence[str]
) -> Iterator[str]:
    framed, bare = tokenizer.encode("a"), _ids(tokenizer, "a")
    bos, eos = ([keys.get(f"tokenizer.ggml.{end}_token_id")] for end in ("bos", "eos"))
    adds_bos, adds_eos = (keys[f"tokenizer.ggml.add_{end}_token"] for end in ("bos", "eos"))
    if framed != bos * adds_bos + bare + eos * adds_eos:
        raise CheckpointError(
            "This tokenizer puts other tokens around a text than BOS and EOS, which GGUF has no keys for.",
            "Use another format.",
        )
    if adds_bos and any(_ids(tokenizer, chat)[:1] != bos for chat in chats):
        yield (
            "llama.cpp and Ollama put BOS before chats too, since the tokenizer puts it before plain text. "
            "The model's chat template does not, and GGUF has one key for both."
        )
    if keys["tokenizer.ggml.pre"] in CASED_RULES:
        yield (
            "This tokenizer cuts words at capitals and keeps marks with their letters. llama.cpp does so only for "
            "A to Z, so it may cut words in other scripts differently."
        )
    if _ids(tokenizer, unicodedata.normalize("NFD", "é")) == _ids(tokenizer, "é"):
        yield (
            "This tokenizer joins a letter and a separate accent into one character (NFC), and llama.cpp does not. "
            "Text as it is usually typed is cut alike."
        )
