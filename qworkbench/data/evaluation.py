"""Cut a text into the windows that are scored: disjoint ones with the tail dropped, as in the GPTQ and AWQ papers.

With a stride, the window moves by the stride and scores only tokens not yet scored, and the tail is kept.
"""

from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import Any

from qworkbench.core.errors import SettingError, TextError, choices, whole_number
from qworkbench.core.record import stored
from qworkbench.data.chats import bos_ids
from qworkbench.data.sources import open_corpus
from qworkbench.data.tokens import CHARACTERS_PER_TOKEN, chat_ids, check_ids, encode, fingerprint
from qworkbench.models.loaded import LoadedModel

PAPERS_SEQ_LEN = 2048
READ_CHARACTERS = 4_000_000  # of a large corpus: about a million tokens, three times WikiText-2's test split


# The first starts each window with BOS if the model's own prompts have it. The second never adds it.
PROTOCOLS = ("model", "papers")


@stored("Protocol")
@dataclass(frozen=True)
class Protocol:
    """How a text was cut and scored. Numbers are comparable only under equal protocols.

    bos: whether each window starts with BOS. Without it, this is the papers' protocol.
    planned: how many windows a run was to score, if it has not scored them all.
    """

    text: str
    text_hash: str
    seq_len: int
    stride: int | None
    windows: int
    total_windows: int
    bos: bool = False
    planned: int = 0

    @property
    def cut(self) -> tuple[object, ...]:
        """Protocols with the same cut choose among the same windows."""
        return self.text_hash, self.seq_len, self.stride, self.total_windows, self.bos

    @property
    def places(self) -> range:
        """Which of the text's windows were scored: evenly spaced, from the first."""
        return range(self.total_windows)[:: max(1, self.total_windows // (self.planned or self.windows))][
            : self.windows
        ]

    @property
    def partial(self) -> bool:
        """Whether some of the text's windows were left out."""
        return self.windows < self.total_windows

    def __str__(self) -> str:
        share = f"partial run, {self.windows} of {self.total_windows}" if self.partial else f"all {self.windows}"
        share = f"the first {self.windows} of a run of {self.planned}" if self.planned else share
        cut = "disjoint" if self.stride is None else f"stride {self.stride}"
        return (
            f"{self.text} (hash {self.text_hash[:8]}): {share} windows of {self.seq_len} tokens, {cut}; "
            f"per token, {'BOS first in each window' if self.bos else 'no BOS added'}"
        )


@dataclass(frozen=True)
class Window:
    """The tokens before `first_scored` are context only. The very first has none, so is never scored."""

    ids: Sequence[int]
    first_scored: int = 1


@dataclass(frozen=True)
class Evaluation:
    """The windows of a text that are to be scored."""

    windows: Sequence[Window]
    protocol: Protocol
    notices: tuple[str, ...]
    documents: Sequence[Sequence[int]] = ()  # all that the windows were chosen from


def make_evaluation(
    text: Any, loaded: LoadedModel, seq_len: int | None, stride: int | None, count: int | None, protocol: str = "model"
) -> Evaluation:
    if protocol not in PROTOCOLS:
        raise SettingError(f"There is no protocol {protocol!r}.", choices(protocol, PROTOCOLS))
    length = loaded.window_length(PAPERS_SEQ_LEN, seq_len)
    stride = None if stride is None else whole_number("stride", stride, 1, length)
    count = None if count is None else whole_number("windows", count, 1)
    corpus = open_corpus(text, False, max(READ_CHARACTERS, (count or 0) * length * CHARACTERS_PER_TOKEN))
    notices, bos = corpus.notices, bos_ids(loaded.tokenizer)[: length - 1] if protocol == "model" else []

    documents = [encode(loaded, corpus.text)] if corpus.text else corpus.ids or chat_ids(loaded, corpus)
    # Chats and given ids start as they do. If that is with BOS, so do their later windows.
    unopened = bos if corpus.text else []
    bodies = [(bos, ids[len(bos) :]) if ids[: len(bos)] == bos else (unopened, ids) for ids in documents]
    if corpus.text and stride is None and 1 < (whole := sum(map(len, bodies[0]))) < length:
        notices += (f"{corpus.name} is shorter than a window of {length} tokens, so it is scored whole.",)
        length = whole
    keep_tail = stride is not None or not corpus.text  # chats and given ids are scored each by itself, to its end
    spans = [(*body, *span) for body in bodies for span in _spans(body, length, stride, keep_tail)]
    if not spans:
        raise TextError(f"There is too little in {corpus.name} to score.", "Give two tokens or more.")

    has_bos, count = any(lead for lead, _ in bodies), min(count or len(spans), len(spans))
    used = Protocol(corpus.name, fingerprint(documents), length, stride, count, len(spans), has_bos)
    chosen = [spans[place] for place in used.places]
    windows = [Window([*lead, *ids[start : start + length - len(lead)]], first) for lead, ids, start, first in chosen]
    check_ids(loaded, [window.ids for window in windows], corpus.name)
    return Evaluation(windows, used, notices, documents)


def _spans(body: Sequence[Sized], length: int, stride: int | None, keep_tail: bool) -> Iterator[tuple[int, int]]:
    """Where each window's text starts, and the place in the window, after any BOS, of the first token to score."""
    lead, tokens = map(len, body)
    scored_until, room = 0, length - lead
    for start in range(0, tokens, min(stride or room, room)):
        end = min(start + room, tokens)
        first = max(1, lead + scored_until - start)
        if (keep_tail or end - start == room) and first < lead + end - start:
            yield start, first
        scored_until = end
