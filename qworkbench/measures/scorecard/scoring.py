"""Fill one variant's row, a passage at a time."""

import hashlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch

from qworkbench.core.errors import NumericalError, TextError
from qworkbench.data.evaluation import Window
from qworkbench.data.scoring.long_text import LongText
from qworkbench.inference.batch import Continuation
from qworkbench.inference.generation import configured_stop_ids, stop_ids
from qworkbench.measures.common.predictions import final_streams, windows_at_once
from qworkbench.measures.scorecard.behaviour import Question, checks_of, question
from qworkbench.measures.scorecard.long_context import LongContext
from qworkbench.measures.scorecard.passages import Column, Passage, compare_predictions
from qworkbench.measures.scorecard.reference import Reference, decoding_speed, replies_of
from qworkbench.measures.scorecard.row import KINDS, OWN_KINDS, Row
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.structure.catcher import BlockInputCatcher

Item = TypeVar("Item")
Labelled = tuple[str, Window]
PROMPTS_AT_ONCE = 24
NARROW = 0.1  # a thorough run goes on until the interval of a kind's KL is within this share of it
MISSED_STOP = math.log(20)  # a variant misses an end if its stop token is so much less likely there, in nats


@dataclass(frozen=True)
class Material:
    """What a scorecard reads. Of each list it takes the first `least`, and the others only while intervals are wide."""

    texts: Mapping[str, Sequence[Labelled]]
    questions: Mapping[str, Sequence[Question]]
    long: LongText | None
    least: Mapping[str, int]
    timed: bool

    @property
    def steps(self) -> int:
        """The most that a variant can take. The long text counts as its length in passages."""
        lists = [*self.texts.values(), *self.questions.values()]
        return sum(map(len, lists)) + (len(self.long.ids) // 256 if self.long else 0)


class Scorer:
    """`tell(row, steps)` hears of the row so far whenever it grows, and between the parts of a long step."""

    def __init__(
        self, reference: Reference, variant: LoadedModel, name: str, row: Row, tell: Callable[[Row, int], None]
    ) -> None:
        self.reference, self.variant, self.name, self.row, self._tell = reference, variant, name, row, tell
        self._catcher, self._steps = BlockInputCatcher(variant.model), 0
        self._replies: list[tuple[Question, Continuation, Continuation]] = []

    def run(self, material: Material) -> Row:
        try:
            for kind, windows in material.texts.items():
                least, at_once = material.least[kind], self._windows_at_once(windows)
                for start in range(0, len(windows[:least]), at_once):
                    self._read(kind, windows[:least][start : start + at_once])
                for some in self._while_wide(kind, windows[least:], at_once):
                    self._read(kind, some)
            # A batch of replies takes about as long as one, so the first prompts of all kinds go together.
            first = [each for kind, own in material.questions.items() for each in own[: material.least[kind]]]
            for start in range(0, len(first), PROMPTS_AT_ONCE):
                self._ask(first[start : start + PROMPTS_AT_ONCE])
            for kind, questions in material.questions.items():
                for asked in self._while_wide(kind, questions[material.least[kind] :], PROMPTS_AT_ONCE):
                    self._ask(asked)
            if material.long:
                (whole,) = self._compare([("", Window(material.long.ids))], with_text=False)
                found = LongContext.of(whole, material.long, self.reference.loaded.tokenizer)
                self.row = replace(self.row, long_context=found)
            self.row = replace(self.row, speed=decoding_speed(self.variant, self.name) if material.timed else None)
        except _VariantFails as failure:
            self.row = replace(self.row, failure=str(failure))
        return replace(self.row, finished=True)

    def _while_wide(self, kind: str, items: Sequence[Item], at_once: int) -> Iterator[Sequence[Item]]:
        end = self._steps + len(items)
        for start in range(0, len(items), at_once):
            if self._is_narrow(kind):
                break
            yield items[start : start + at_once]
        self._steps = end

    def _is_narrow(self, kind: str) -> bool:
        """Checks on replies have no such interval, so they use all their prompts."""
        kl = self.row.columns[kind].kl if kind in self.row.columns else None
        return bool(kl and kl.interval and kl.interval[1] <= (1 + NARROW) * kl.value)

    def _windows_at_once(self, windows: Sequence[Labelled]) -> int:
        longest = max(len(window.ids) for _, window in windows)
        return max(1, windows_at_once([self.reference.loaded.model, self.variant.model], longest))

    @torch.no_grad()
    def _compare(self, labelled: Sequence[Labelled], *, with_text: bool = True) -> list[Passage]:
        windows, passages = [window for _, window in labelled], []
        theirs, ours = self.reference.streams(windows, self._tick), final_streams(self._catcher, windows, 1, self._tick)
        for (label, window), original, variant in zip(labelled, theirs, ours, strict=True):
            text = self.reference.loaded.tokenizer.decode(window.ids[window.first_scored :]) if with_text else ""
            readers = (self.reference.catcher, original), (self._catcher, variant)
            try:
                passages.append(compare_predictions(label, text, window, readers))
            except NumericalError as error:
                raise _VariantFails(error.cause) from error
        return passages

    def _read(self, kind: str, windows: Sequence[Labelled]) -> None:
        self._add(kind, self._compare(windows))
        self._tick(len(windows))

    def _add(self, kind: str, passages: Sequence[Passage]) -> None:
        before = self.row.columns[kind].passages if kind in self.row.columns else ()
        columns = {**self.row.columns, kind: Column((*before, *passages))}
        self.row = replace(self.row, columns={each: columns[each] for each in KINDS if each in columns})

    def _ask(self, questions: Sequence[Question]) -> None:
        """Both models reply. For a column, the variant also reads the original's replies."""
        original, prompts = self.reference.loaded, [each.ids for each in questions]
        expected = self.reference.replies(prompts, self._tick)
        read = [(asked, reply) for asked, reply in zip(questions, expected, strict=True) if asked.kind in KINDS]
        windows = [(asked.text, Window([*asked.ids, *reply.ids], len(asked.ids))) for asked, reply in read]
        for (asked, reply), passage in zip(read, self._compare(windows) if read else (), strict=True):
            self._add(asked.kind, [passage])
            if reply.stopped and asked.kind not in OWN_KINDS:
                missed = bool(passage.loss[-1] - passage.original_loss[-1] > MISSED_STOP)
                self.row = replace(self.row, ends=(self.row.ends[0] + 1, self.row.ends[1] + missed))
        found = replies_of(self.variant, prompts, original.context, self._tick)
        self._replies += zip(questions, expected, found, strict=True)
        used = {reply.ids[-1] for _, reply, _ in self._replies if reply.stopped}
        lost = lost_stops(original, self.variant, used)
        self.row = replace(self.row, checks=checks_of(original, self._replies), lost_stops=lost)
        self._tick(len(questions))

    def _tick(self, steps: int = 0) -> None:
        self._steps += steps
        self._tell(self.row, self._steps)


class _VariantFails(Exception):
    """A NaN of the variant's is a finding. One of the original's stays an error."""


def lost_stops(original: LoadedModel, variant: LoadedModel, used: Collection[int] = ()) -> tuple[str, ...]:
    """Of the stop tokens that ended the original's replies, or else of its tokenizer's end of text.

    We stop at that end of text in any case, but transformers goes by the generation config alone.
    """
    lost = {token for stops in (configured_stop_ids, stop_ids) for token in {*stops(original)} - {*stops(variant)}}
    return tuple(map(original.tokenizer.decode, sorted(lost & {*(used or [original.tokenizer.eos_token_id])})))


def has_same_template(original: LoadedModel, variant: LoadedModel) -> bool:
    def written(loaded: LoadedModel) -> tuple[int, ...] | None:
        try:
            return question(loaded, "chat", "Hello! What is 12 + 30?\nAnswer briefly.").ids
        except TextError:
            return None

    return written(original) == written(variant)


def settings_hash(*models: LoadedModel) -> str:
    """Of what changes a row, and that a checksum of the weights does not cover."""
    settings = [
        (each.model.generation_config.eos_token_id, stop_ids(each), each.tokenizer.chat_template) for each in models
    ]
    return hashlib.sha256(repr(settings).encode()).hexdigest()[:16]
