"""Choose the windows of tokens that a method learns from."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from qworkbench.core.errors import TextError, whole_number
from qworkbench.data.builtin import sample_chats
from qworkbench.data.calibration_set import Calibration
from qworkbench.data.chats import bos_ids, has_template, templated_ids
from qworkbench.data.sources import open_corpus
from qworkbench.data.tokens import CHARACTERS_PER_TOKEN, chat_ids, check_ids, encode, fingerprint, spread, window_at
from qworkbench.models.loaded import LoadedModel

DEFAULT_SAMPLES = 32
DEFAULT_SEQ_LEN = 512
DEFAULT_CHAT_LEN = 2048  # tools or a system prompt may fill 512 tokens before the user has said a word
SHORTEST_CUT = 128
SAMPLES_PER_CHAT = 8
# Tokenizing takes some hundred bytes for each character, so a longer text is sampled first.
MOST_CHARACTERS = 2_000_000
READ_CHARACTERS = 12_000_000  # of a large corpus; WikiText-2's training split fits


def make_calibration(
    source: Any, loaded: LoadedModel, widest_input: int, samples: int, seq_len: int | None
) -> Calibration:
    """Token ids are used as given. Text and chats give up to `samples` windows, spread evenly."""
    samples = whole_number("samples", samples, 1)
    needed = samples * whole_number("seq_len", DEFAULT_SEQ_LEN if seq_len is None else seq_len, 2)
    corpus = open_corpus(source, True, max(READ_CHARACTERS, needed * CHARACTERS_PER_TOKEN))
    name, notices = corpus.name, list(corpus.notices)
    windows: Sequence[Sequence[int]] = corpus.ids
    if not corpus.ids:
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
            wanted = samples // SAMPLES_PER_CHAT if source is None and has_template(loaded.tokenizer) else 0
            chats = _some_chats(loaded, wanted, length)
            if wanted and not chats:
                notices.append("The model's template does not take the built-in chats, so only prose is used.")
            text = _text_windows(loaded, corpus.text, samples - len(chats), length - len(lead))
            windows = [*([*lead, *ids] for ids in text), *chats]
            name += " and built-in chats" if chats else ""
        if len(windows) < samples:
            notices.append(f"There is only enough in {corpus.name} for {len(windows)} of {samples} samples.")
    if not windows:
        raise TextError(f"There are no tokens in {corpus.name}.", "Give some text.")
    check_ids(loaded, windows, corpus.name)

    tokens = sum(map(len, windows))
    if tokens < widest_input:
        notices.append(
            f"Calibration has {tokens:,} tokens, fewer than the {widest_input:,} inputs of the widest layer, so "
            f"the result will be poor. Give more text: {10 * widest_input:,} tokens or more."
        )
    return Calibration(name, tuple(map(tuple, windows)), fingerprint(windows), tuple(notices))


def at_most(calibration: Calibration, tokens: int | None) -> Calibration:
    """The start of every window, up to `tokens` in all: many short windows show more than a few long ones."""
    if tokens is None or calibration.tokens <= tokens:
        return calibration
    windows = spread(calibration.windows, max(1, tokens // SHORTEST_CUT))
    windows = tuple(window[: tokens // len(windows)] for window in windows)
    return replace(calibration, windows=windows, hash=fingerprint(windows))


def _some_chats(loaded: LoadedModel, count: int, length: int) -> list[list[int]]:
    """A chat model that is calibrated on prose alone is tuned for the wrong text, so the default has chats in it."""
    with suppress(TextError):
        return [templated_ids(loaded.tokenizer, chat, to_answer=False)[:length] for chat in sample_chats()[:count]]
    return []


def _text_windows(loaded: LoadedModel, text: str, samples: int, length: int) -> Sequence[Sequence[int]]:
    stretch = length * CHARACTERS_PER_TOKEN
    if len(text) > max(MOST_CHARACTERS, samples * stretch):
        starts = spread(range(0, len(text) - stretch + 1, stretch), samples)
        return [window for start in starts if (window := window_at(loaded, text, start, length))]
    ids = encode(loaded, text)
    windows = [ids[start : start + length] for start in range(0, len(ids), length)]
    whole = len(ids) // length
    return spread(windows[:whole], samples) if whole >= samples else windows
