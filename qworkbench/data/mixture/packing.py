"""Fill windows with short pieces of text, so that a few windows show many subjects."""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from math import gcd
from typing import TypeVar

from qworkbench.data.chats import bos_ids
from qworkbench.data.tokens import encode
from qworkbench.models.loaded import LoadedModel

Item = TypeVar("Item")
# The end of a line or a sentence. Chinese and Japanese put no space there. Hindi and Arabic have marks of their own.
BREAK = re.compile(r"\n|(?<=[\u3002\uff01\uff1f])|(?<=[.!?\u0964\u061f]) |$")
GLANCE = 8  # characters for each token wanted: enough to learn what a piece costs, without tokenizing all of it


def scattered(items: Sequence[Item]) -> list[Item]:
    """Reordered so that the first few, or every n-th, are an even sample of them all.

    It goes round the list in strides. One that shares no factor with the length meets every item once.
    """
    count = len(items)
    strides = (stride for stride in range(1, count) if gcd(stride, count) == 1)
    stride = min(strides, key=lambda stride: _unevenness(stride, count), default=1)
    return [items[place * stride % count] for place in range(count)]


def _unevenness(stride: int, count: int) -> int:
    """The sum of the terms of a continued fraction. A large term means that the strides bunch up for a long while."""
    return count // stride + _unevenness(count % stride, stride) if stride else 0


def text_windows(loaded: LoadedModel, pieces: Sequence[str], length: int, turn: int) -> Iterator[list[int]]:
    """The pieces take turns of about `turn` tokens, until all are used up. Only the last window may be short."""
    lead, waiting = bos_ids(loaded.tokenizer)[: length - 1], deque(scattered(pieces))
    while waiting:
        ids, gap = list(lead), ""
        while waiting and len(ids) < length:
            start, rest = _cut(loaded, waiting.popleft(), min(turn, length - len(ids)))
            ids += encode(loaded, gap + start)
            gap = "\n\n"
            if rest.strip():
                waiting.append(rest)
        yield ids[:length]


def _cut(loaded: LoadedModel, piece: str, tokens: int) -> tuple[str, str]:
    """Its start and its rest, parted at the first break after about so many tokens."""
    glance = piece[: GLANCE * tokens]
    characters = max(1, len(glance) * tokens // max(1, len(encode(loaded, glance))))
    found = BREAK.search(piece, characters)
    assert found  # the piece's end is a break too
    return piece[: found.start()], piece[found.end() :].lstrip("\n")
