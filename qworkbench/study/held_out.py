"""The text that a study measures on, and whether a variant was calibrated on it."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

from qworkbench.data.calibration import MIXTURE, at_most
from qworkbench.data.calibration_set import Calibration
from qworkbench.data.evaluation import Evaluation, make_evaluation
from qworkbench.data.overlap import overlap_notices
from qworkbench.study.state import StudyState
from qworkbench.study.variant import Variant


class HeldOutMethods(StudyState):
    """The part of `Study` that keeps the text for measuring apart from the text for calibration."""

    @cached_property
    def held_out(self) -> Evaluation:
        """The sample of the default text."""
        return self._windows_of(None)

    def sample(self, text: Any) -> Evaluation:
        """Enough of a text for layer errors, which settle long before perplexity does."""
        return self.held_out if text is None else self._windows_of(text)

    def with_overlap_notices(self, text: Evaluation, variants: Iterable[Variant] = ()) -> Evaluation:
        """With a notice for each calibration that it is not held out from: the study's, and each variant's own."""
        seen = {each.hash: each for each in (self._calibration, *map(self._seen_by, variants)) if each}
        notices = (notice for calibration in seen.values() for notice in overlap_notices(calibration, text))
        return replace(text, notices=tuple(dict.fromkeys([*text.notices, *notices])))

    def is_held_out(self, text: Evaluation, variant: Variant) -> bool:
        """Whether a variant is known not to have been calibrated on this text."""
        if seen := self._seen_by(variant):
            return not overlap_notices(seen, text)
        if not (used := variant.provenance.calibration):
            return True
        return text.protocol.text == "WikiText-2 test" and used["text"].startswith(
            ("WikiText-2 train", "WikiText-2 valid", MIXTURE)
        )

    def _seen_by(self, variant: Variant) -> Calibration | None:
        """A checkpoint has only the hash of its calibration, which may be that of the study's."""
        made = variant.provenance
        if made.seen or not (made.calibration and self._calibration):
            return made.seen
        ours = at_most(self._calibration, made.recipe.max_tokens if made.recipe else None)
        return ours if ours.hash == made.calibration["hash"] else None

    def _windows_of(self, text: Any) -> Evaluation:
        return make_evaluation(text, self.original, self.original.window_length(256), None, 4)
