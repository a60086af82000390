"""Find out whether a model is measured on the text that it was calibrated on."""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np

from qworkbench.results.calibration import Calibration
from qworkbench.text.evaluation import Evaluation

# So many tokens in a row are seldom the same by chance. A few such runs may be: a licence, or a quotation.
RUN = 32
SHORTEST_RUN = 8
LEAST_SHARE = 0.05


def overlap_notices(calibration: Calibration | None, evaluation: Evaluation) -> tuple[str, ...]:
    """It goes by the tokens, so the same text is found under another name, or cut at other places."""
    if calibration is None:
        return ()
    windows, documents = _without_opening(calibration.windows), _without_opening(evaluation.documents)
    run = min(RUN, max(map(len, windows)), max(map(len, documents)))
    if run < SHORTEST_RUN:
        return ()
    seen, measured = _runs(windows, run), _runs(documents, run)
    # One text may be far longer than the other, and hold all of it.
    shares = {"of the calibration": np.isin(seen, measured).mean(), "of it": np.isin(measured, seen).mean()}
    if max(shares.values()) < LEAST_SHARE:
        return ()
    whose = max(shares, key=shares.__getitem__)
    return (
        f"The text that is measured, {evaluation.protocol.text}, overlaps the calibration text, {calibration.text}: "
        f"{shares[whose]:.0%} {whose} is in both. That flatters the variants, so measure on other text.",
    )


def _without_opening(sequences: Sequence[Sequence[int]]) -> Sequence[Sequence[int]]:
    """Chats may all start with one long system prompt, which is no overlap."""
    if len(sequences) == 1:
        return sequences
    shared = sum(1 for _ in takewhile(lambda tokens: len(set(tokens)) == 1, zip(*sequences, strict=False)))
    return [ids[shared:] for ids in sequences] if shared < min(map(len, sequences)) else sequences


def _runs(sequences: Sequence[Sequence[int]], length: int) -> np.ndarray:
    """A hash of every run of `length` tokens."""
    found = []
    for ids in sequences:
        if (count := len(ids) - length + 1) > 0:
            tokens, hashes = np.array(ids, dtype=np.int64), np.zeros(count, dtype=np.int64)
            for place in range(length):
                hashes = hashes * 1_000_003 + tokens[place : place + count]
            found.append(hashes)
    return np.concatenate(found)
