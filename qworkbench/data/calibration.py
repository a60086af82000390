"""Choose the windows of tokens that a method learns from."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike, fspath
from typing import Any

from qworkbench.core.errors import TextError, whole_number
from qworkbench.data.calibration_set import Calibration
from qworkbench.data.chats import bos_ids
from qworkbench.data.mixture.windows import mix
from qworkbench.data.sources import is_mixture, open_corpus
from qworkbench.data.tokens import CHARACTERS_PER_TOKEN, chat_ids, check_ids, encode, fingerprint, spread, window_at
from qworkbench.models.images import ImageWindow
from qworkbench.models.loaded import LoadedModel

DEFAULT_SAMPLES = 32
DEFAULT_SEQ_LEN = 512
DEFAULT_CHAT_LEN = 2048  # tools or a system prompt may fill 512 tokens before the user has said a word
SHORTEST_CUT = 128
MIXTURE = "the built-in mixture of prose, code, languages, mathematics and chats"
# Tokenizing takes some hundred bytes for each character, so a longer text is sampled first.
MOST_CHARACTERS = 2_000_000
READ_CHARACTERS = 12_000_000  # of a large corpus; WikiText-2's training split fits

Windows = Sequence[Sequence[int]]


def make_calibration(
    source: Any, loaded: LoadedModel, widest_input: int, samples: int, seq_len: int | None
) -> Calibration:
    """Token ids are used as given. Text and chats give up to `samples` windows, spread evenly. None is the mixture."""
    samples = whole_number("samples", samples, 1)
    seq_len = None if seq_len is None else whole_number("seq_len", seq_len, 2)
    name, windows, notices = (
        _from_mixture(loaded, samples, seq_len)
        if is_mixture(source)
        else _from_corpus(source, loaded, samples, seq_len)
    )
    if not windows:
        raise TextError(f"There are no tokens in {name}.", "Give some text.")
    check_ids(loaded, windows, name)

    notices += scarcity_notices(windows, widest_input)
    named = "mixture" if is_mixture(source) else fspath(source) if isinstance(source, str | PathLike) else None
    asked = None if named is None else (named, samples, seq_len)
    return Calibration(name, tuple(map(tuple, windows)), fingerprint(windows), tuple(notices), asked)


def scarcity_notices(windows: Windows, widest_input: int) -> list[str]:
    if (tokens := sum(map(len, windows))) >= widest_input:
        return []
    return [
        f"Calibration has {tokens:,} tokens, fewer than the {widest_input:,} inputs of the widest layer, so "
        f"the result will be poor. Give more text: {10 * widest_input:,} tokens or more."
    ]


def at_most(calibration: Calibration, tokens: int | None) -> Calibration:
    """The start of every window, up to `tokens` in all: many short windows show more than a few long ones."""
    if tokens is None or calibration.tokens <= tokens:
        return calibration
    texts = [window for window in calibration.windows if not isinstance(window, ImageWindow)]
    images = [window for window in calibration.windows if isinstance(window, ImageWindow)]
    images = [*spread(images, len(images) * tokens // calibration.tokens)]  # their share, since none can be cut
    tokens = max(tokens - sum(map(len, images)), min(tokens, SHORTEST_CUT))
    texts = [*spread(texts, max(1, tokens // SHORTEST_CUT))]
    windows = (*(window[: tokens // len(texts)] for window in texts), *images)
    return replace(calibration, windows=windows, hash=fingerprint(windows))


def _from_mixture(loaded: LoadedModel, samples: int, seq_len: int | None) -> tuple[str, Windows, list[str]]:
    mixture = mix(loaded, samples, loaded.window_length(DEFAULT_SEQ_LEN, seq_len))
    notices = list(mixture.notices)
    if len(mixture.windows) < samples:
        notices.append(
            f"There is only enough in the built-in mixture for {len(mixture.windows)} of {samples} samples. "
            "For more, give a text of your own, or c4 or pileval."
        )
    return MIXTURE, mixture.windows, notices


def _from_corpus(source: Any, loaded: LoadedModel, samples: int, seq_len: int | None) -> tuple[str, Windows, list[str]]:
    needed = samples * (seq_len or DEFAULT_SEQ_LEN)
    corpus = open_corpus(source, True, max(READ_CHARACTERS, needed * CHARACTERS_PER_TOKEN))
    notices = list(corpus.notices)
    if corpus.ids:
        return corpus.name, corpus.ids, notices
    length = loaded.window_length(DEFAULT_CHAT_LEN if corpus.chats else DEFAULT_SEQ_LEN, seq_len)
    if corpus.chats:
        whole = chat_ids(loaded, corpus, samples)
        windows = [ids[:length] for ids in whole if ids]
        if cut := sum(len(ids) > length for ids in whole):
            notices.append(f"{cut} of the chats were cut at {length} tokens. Raise seq_len to keep more.")
        if len(corpus.chats) > samples:
            notices.append(f"{samples} of the {len(corpus.chats)} chats are used. Raise samples for more.")
    else:
        lead = bos_ids(loaded.tokenizer)[: length - 1]
        windows = [[*lead, *ids] for ids in _text_windows(loaded, corpus.text, samples, length - len(lead))]
    if len(windows) < samples:
        notices.append(f"There is only enough in {corpus.name} for {len(windows)} of {samples} samples.")
    return corpus.name, windows, notices


def _text_windows(loaded: LoadedModel, text: str, samples: int, length: int) -> Windows:
    stretch = length * CHARACTERS_PER_TOKEN
    if len(text) > max(MOST_CHARACTERS, samples * stretch):
        starts = spread(range(0, len(text) - stretch + 1, stretch), samples)
        return [window for start in starts if (window := window_at(loaded, text, start, length))]
    ids = encode(loaded, text)
    windows = [ids[start : start + length] for start in range(0, len(ids), length)]
    whole = len(ids) // length
    return spread(windows[:whole], samples) if whole >= samples else windows
