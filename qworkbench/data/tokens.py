"""Steps that calibration and evaluation share."""

import hashlib
import json
from collections.abc import Sequence
from typing import TypeVar

from qworkbench.core.errors import TextError
from qworkbench.data.chats import has_template, templated_ids
from qworkbench.data.sources import Corpus
from qworkbench.models.images import ImageWindow
from qworkbench.models.loaded import LoadedModel

Item = TypeVar("Item")
CHARACTERS_PER_TOKEN = 16  # generous: prose has about 4


def encode(loaded: LoadedModel, text: str) -> list[int]:
    return loaded.tokenizer(text, add_special_tokens=False, verbose=False, return_attention_mask=False).input_ids


def window_at(loaded: LoadedModel, text: str, start: int, length: int) -> list[int]:
    """From the character `start` on. The first token is dropped, since the cut may have fallen inside a word."""
    return encode(loaded, text[start : start + length * CHARACTERS_PER_TOKEN])[1 : length + 1]


def chat_ids(loaded: LoadedModel, corpus: Corpus, most: int | None = None) -> list[list[int]]:
    if not has_template(loaded.tokenizer):
        raise TextError(
            f"{loaded.name} has no chat template to put these chats in.", "Give plain text, or name one column of it."
        )
    return [templated_ids(loaded.tokenizer, chat, to_answer=False) for chat in spread(corpus.chats, most)]


def check_ids(loaded: LoadedModel, windows: Sequence[Sequence[int]], name: str) -> None:
    for number, window in enumerate(windows, 1):
        if not 0 <= (bad := min(window) if min(window) < 0 else max(window)) < loaded.vocabulary:
            raise TextError(
                f"Sample {number} of {name} holds the id {bad}, and the model has ids 0 to {loaded.vocabulary - 1}.",
                "Use this model's own tokenizer.",
            )
        if loaded.context and len(window) > loaded.context:
            raise TextError(
                f"Sample {number} of {name} has {len(window)} tokens, and the model reads at most {loaded.context}.",
                "Cut it shorter.",
            )


def spread(items: Sequence[Item], count: int | None) -> Sequence[Item]:
    """`count` items at even steps from the first to near the last, or all of them if there are no more."""
    if count is None or count >= len(items):
        return items
    return [items[index * len(items) // count] for index in range(count)]


def fingerprint(windows: Sequence[Sequence[int]]) -> str:
    listed = [[each.digest, *each] if isinstance(each, ImageWindow) else each for each in windows]
    return hashlib.sha256(json.dumps(listed, separators=(",", ":")).encode()).hexdigest()
