"""LightCompress's ways of drawing calibration samples from a text, which it calls `preproc`."""

import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from qworkbench.core.errors import TextError, warn
from qworkbench.data.calibration import make_calibration
from qworkbench.data.calibration_set import Calibration
from qworkbench.data.chats import has_template, templated_ids
from qworkbench.data.sources import documents, is_mixture, open_corpus
from qworkbench.data.tokens import CHARACTERS_PER_TOKEN, encode, window_at
from qworkbench.models.loaded import LoadedModel
from qworkbench.study import Study

# Samples are drawn from the start of a corpus: this much of it, or more if many are wanted.
POOL_CHARACTERS = 20_000_000


@dataclass(frozen=True)
class Samples:
    """What the section `calib` asks for. `corpus` is the name of the one that `source` is, or is a copy of."""

    source: Any
    corpus: str | None
    count: int
    seq_len: int | None
    preproc: str
    seed: int
    as_chats: bool


@dataclass(frozen=True)
class _Draw:
    loaded: LoadedModel
    pool: list[str]
    count: int
    length: int
    generator: random.Random
    as_chats: bool

    def shuffled(self, whole: bool = False, long: bool = False) -> Iterator[list[int]]:
        """Each document's tokens: its start unless it is wanted `whole`. `long` passes over those that are short."""
        for text in self.generator.sample(self.pool, len(self.pool)):
            # A token is at least a byte, so most short documents need not be tokenized.
            if text.strip() and not (
                long and not self.as_chats and len(text.encode(errors="replace")) < self.length - 2
            ):
                ids = self.tokens(text[: self.length * CHARACTERS_PER_TOKEN * (64 if whole else 1)])
                if ids and not (long and len(ids) < self.length):
                    yield ids

    def tokens(self, text: str) -> list[int]:
        if self.as_chats:
            return templated_ids(self.loaded.tokenizer, [{"role": "user", "content": text}], to_answer=True)
        return self.loaded.tokenizer(text, verbose=False).input_ids

    def window(self, ids: list[int]) -> list[int]:
        start = self.generator.randint(0, max(0, len(ids) - self.length))
        return ids[start : start + self.length]


def _starts_of_long_documents(draw: _Draw) -> Iterable[list[int]]:
    return (ids[: draw.length] for ids in draw.shuffled(long=True))


def _windows_of_long_documents(draw: _Draw) -> Iterable[list[int]]:
    return map(draw.window, draw.shuffled(whole=True, long=True))


def _starts_of_documents(draw: _Draw) -> Iterable[list[int]]:
    return (ids[: draw.length] for ids in draw.shuffled())


def _short_documents_joined(draw: _Draw) -> Iterable[list[int]]:
    short = islice((ids for ids in draw.shuffled() if len(ids) <= draw.length), draw.count)
    joined = [token for ids in short for token in ids]
    return (joined[end - draw.length : end] for end in range(draw.length, len(joined) + 1, draw.length))


def _windows_of_joined_text(draw: _Draw) -> Iterator[list[int]]:
    text, stretch = "\n\n".join(draw.pool), draw.length * CHARACTERS_PER_TOKEN
    if draw.as_chats or len(text) <= draw.count * stretch:
        shuffled = (token for ids in draw.shuffled(whole=True) for token in ids)
        ids = [*islice(shuffled, 8 * draw.count * draw.length)] if draw.as_chats else encode(draw.loaded, text)
        yield from (draw.window(ids) for _ in range(draw.count if len(ids) > draw.length else 1))
        return
    for _ in range(draw.count):
        yield window_at(draw.loaded, text, draw.generator.randint(0, len(text) - stretch), draw.length)


PREPROCS: dict[str, Callable[[_Draw], Iterable[list[int]]]] = {
    **dict.fromkeys(["txt_general_preproc", "general"], _starts_of_long_documents),
    "c4_gptq": _windows_of_long_documents,
    **dict.fromkeys(["pileval_smooth", "ultrachat_general", "original_txt"], _starts_of_documents),
    "pileval_awq": _short_documents_joined,
    **dict.fromkeys(
        ["wikitext2_gptq", "ptb_gptq", "pile_gptq", "pileval_omni", "random_truncate_txt"], _windows_of_joined_text
    ),
}


def calibrate(study: Study, samples: Samples) -> Calibration:
    """The mixture, token ids and chats are samples already, so they are used as a study always uses them."""
    loaded, notices = study.original, []
    length = loaded.window_length(samples.seq_len or 2048)
    if samples.seq_len and length < samples.seq_len:
        notices.append(f"calib.seq_len is cut to the {length} tokens that the model reads.")
    if is_mixture(samples.source) or not (glance := open_corpus(samples.source, True, most=1000)).text:
        return study.calibrate(samples.source, samples=samples.count, seq_len=length)
    if samples.as_chats and not has_template(loaded.tokenizer):
        raise TextError(f"{loaded.name} has no chat template.", "Take apply_chat_template out of calib.")

    pool, room = [], max(POOL_CHARACTERS, samples.count * length * CHARACTERS_PER_TOKEN)
    for text in documents(samples.source, for_calibration=True, name=samples.corpus):
        pool.append(text)
        if (room := room - len(text) - 1) < 0:
            break
    draw = _Draw(loaded, pool, samples.count, length, random.Random(samples.seed), samples.as_chats)
    name, way = glance.name.removeprefix("the start of "), PREPROCS[samples.preproc]
    windows = list(islice(way(draw), samples.count))
    # Joining short documents gives fewer windows by design.
    if missing := samples.count - len(windows):
        if not windows or way in (_starts_of_long_documents, _windows_of_long_documents):
            notices.append(
                f"The documents of {name} give {len(windows)} of {samples.count} samples under {samples.preproc}, "
                "so the rest are random windows of the joined text."
            )
            windows += _windows_of_joined_text(replace(draw, count=missing))
        elif way is _starts_of_documents:
            notices.append(f"There is only enough in {name} for {len(windows)} of {samples.count} samples.")
    plain = make_calibration(windows, loaded, study.structure.widest_input, len(windows), None)
    calibration = replace(plain, text=name, notices=(*notices, *plain.notices))
    study.use_calibration(calibration)
    warn(calibration.notices)
    return calibration
