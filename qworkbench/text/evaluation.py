"""Cut a text into the windows that are scored, by one of two protocols.

The papers' (GPTQ, AWQ): disjoint windows, with the tail dropped.
With a stride: the window moves by the stride and scores only tokens not yet scored, and the tail is kept.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from qworkbench.errors import TextError, whole_number
from qworkbench.models.loaded import LoadedModel
from qworkbench.results.perplexity import Protocol
from qworkbench.text.sources import open_corpus
from qworkbench.text.tokens import CHARACTERS_PER_TOKEN, chat_ids, check_ids, encode, fingerprint

PAPERS_SEQ_LEN = 2048
READ_CHARACTERS = 4_000_000  # of a large corpus: about a million tokens, three times WikiText-2's test split


@dataclass(frozen=True)
class Window:
    """The tokens before `first_scored` are context only. The very first has none, so is never scored."""

    ids: Sequence[int]
    first_scored: int = 1


@dataclass(frozen=True)
class Evaluation:
    windows: Sequence[Window]
    protocol: Protocol
    notices: tuple[str, ...]
    documents: Sequence[Sequence[int]] = ()  # all that the windows were chosen from


def make_evaluation(
    source: Any, loaded: LoadedModel, seq_len: int | None, stride: int | None, count: int | None
) -> Evaluation:
    length = loaded.window_length(PAPERS_SEQ_LEN, seq_len)
    stride = None if stride is None else whole_number("stride", stride, 1, length)
    count = None if count is None else whole_number("windows", count, 1)
    corpus = open_corpus(source, False, max(READ_CHARACTERS, (count or 0) * length * CHARACTERS_PER_TOKEN))
    notices = corpus.notices

    if corpus.text:
        documents: Sequence[list[int]] = [encode(loaded, corpus.text)]
        if stride is None and 1 < len(documents[0]) < length:
            notices += (f"{corpus.name} is shorter than a window of {length} tokens, so it is scored whole.",)
            length = len(documents[0])
    else:
        documents = corpus.ids or chat_ids(loaded, corpus)
    # Chats and given ids are scored each by itself, to its end.
    step, keep_tail = stride or length, stride is not None or not corpus.text
    spans = [(ids, *span) for ids in documents for span in _spans(len(ids), length, step, keep_tail)]
    if not spans:
        raise TextError(f"There is too little in {corpus.name} to score.", "Give two tokens or more.")

    chosen = spans if count is None else spans[:: max(1, len(spans) // count)][:count]
    windows = [Window(ids[start : start + length], first) for ids, start, first in chosen]
    check_ids(loaded, [window.ids for window in windows], corpus.name)
    protocol = Protocol(corpus.name, fingerprint(documents), length, stride, len(windows), len(spans))
    return Evaluation(windows, protocol, notices, documents)


def _spans(tokens: int, length: int, step: int, keep_tail: bool) -> list[tuple[int, int]]:
    """Where each window starts, and the place in it of the first token to score."""
    spans, scored_until = [], 0
    for start in range(0, tokens, step):
        end = min(start + length, tokens)
        first = max(1, scored_until - start)
        if (keep_tail or end - start == length) and start + first < end:
            spans.append((start, first))
        scored_until = end
    return spans
