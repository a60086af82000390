"""Find out whether a model is measured on the text that it was calibrated on."""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from qworkbench.data.calibration_set import Calibration
from qworkbench.data.evaluation import Evaluation
from qworkbench.models.images import ImageWindow

# So many tokens in a row are seldom the same by chance. A few such runs may be: a licence, or a quotation.
RUN = 32
SHORTEST_RUN = 8
LEAST_SHARE = 0.05
OVERLAPS = "overlaps the calibration text"


def overlap_notices(calibration: Calibration, evaluation: Evaluation) -> tuple[str, ...]:
    """It goes by the tokens, so the same text is found under another name, or cut at other places."""
    if images := [each.digest for each in evaluation.documents if isinstance(each, ImageWindow)]:
        known = {each.digest for each in calibration.windows if isinstance(each, ImageWindow)}
        notice = (
            f"What is measured {OVERLAPS}, {calibration.text}: {sum(each in known for each in images)} of its "
            f"{len(images)} images are in both. That flatters the variants, so measure on other images."
        )
        return (notice,) if known.intersection(images) else ()
    texts = [window for window in calibration.windows if not isinstance(window, ImageWindow)]
    windows, documents = _without_opening(texts), _without_opening(evaluation.documents)
    run = min(RUN, max(map(len, windows)), max(map(len, documents)))
    if run < SHORTEST_RUN:
        return ()
    seen, measured = _runs(windows, run), _runs(documents, run)
    # One text may be far longer than the other, and hold all of it.
    shares = {"of the calibration": np.isin(seen, measured).mean(), "of it": np.isin(measured, seen).mean()}
    if shares[whose := max(shares, key=shares.__getitem__)] < LEAST_SHARE:
        return ()
    return (
        f"The text that is measured, {evaluation.protocol.text}, {OVERLAPS}, {calibration.text}: "
        f"{shares[whose]:.0%} {whose} is in both. That flatters the variants, so measure on other text.",
    )


def _without_opening(sequences: Sequence[Sequence[int]]) -> Sequence[Sequence[int]]:
    """Chats may all start with one long system prompt, which is no overlap."""
    shared = sum(1 for _ in takewhile(lambda tokens: len(set(tokens)) == 1, zip(*sequences, strict=False)))
    return [ids[shared:] for ids in sequences] if shared < min(map(len, sequences)) else sequences


def _runs(sequences: Sequence[Sequence[int]], length: int) -> np.ndarray:
    """A hash of every run of `length` tokens."""
    weights = 1_000_003 ** np.arange(length, dtype=np.uint64)
    long_enough = (np.array(ids, dtype=np.uint64) for ids in sequences if len(ids) >= length)
    return np.concatenate([sliding_window_view(ids, length) @ weights for ids in long_enough])
