"""Perplexity, KL from the original and top-1 agreement, all from one pass of each model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from qworkbench.errors import whole_number
from qworkbench.models.devices import explaining_memory_errors
from qworkbench.models.finite import non_finite_error
from qworkbench.models.loaded import vocabulary_of
from qworkbench.models.shell import Shell
from qworkbench.models.structure import check_causal
from qworkbench.progress import OnProgress, Progress
from qworkbench.results.perplexity import Score, Scores
from qworkbench.text.evaluation import Evaluation, Window

# The logits of a whole window can outweigh a small model, so only this many exist at a time.
LOGITS_PER_SLICE = 2**23


@torch.no_grad()
def score(
    models: Mapping[str, PreTrainedModel],
    text: Evaluation,
    batch_size: int,
    colours: Mapping[str, int],
    report: OnProgress,
) -> Scores:
    """The first model is the reference for KL and agreement."""
    batch_size = whole_number("batch_size", batch_size, 1)
    shells = {name: Shell(model) for name, model in models.items()}
    check_causal(next(iter(shells.values())))
    total = len(text.windows)
    tokens = np.array([len(window.ids) - window.first_scored for window in text.windows])
    sums = np.zeros((len(models), 3, total))  # loss, KL and agreements, for each model and window

    def so_far(done: int) -> Scores:
        protocol = replace(text.protocol, windows=done)
        entries = {name: Score(protocol, tokens[:done], *sums[m, :, :done]) for m, name in enumerate(models)}
        return Scores(entries, {name: colours.get(name, 0) for name in models}, protocol, text.notices)

    done = 0
    report(Progress("Scoring", 0, total, "windows"))
    with explaining_memory_errors("Lower batch_size or seq_len."):
        for batch in _batches(text.windows, batch_size):
            ids = torch.tensor([window.ids for window in batch])
            streams = {name: shell.final_stream(ids) for name, shell in shells.items()}
            for row, window in enumerate(batch):
                sums[:, :, done] = _window_sums(shells, {name: s[row] for name, s in streams.items()}, window)
                done += 1
                report(Progress("Scoring", done, total, "windows", so_far(done)))
    return so_far(total)


def _batches(windows: Sequence[Window], size: int) -> Iterator[list[Window]]:
    for _, run in groupby(windows, key=lambda window: len(window.ids)):
        alike = list(run)
        yield from (alike[start : start + size] for start in range(0, len(alike), size))


def log_probabilities(shell: Shell, stream: Tensor) -> Iterator[Tensor]:
    """The predictions from a final stream of (tokens, width), in float32, some tokens at a time."""
    for part in stream.split(_slice_length(shell)):
        yield shell.logits(part[None])[0].float().log_softmax(-1)


def _slice_length(shell: Shell) -> int:
    return max(1, LOGITS_PER_SLICE // vocabulary_of(shell.model))


def _window_sums(shells: Mapping[str, Shell], streams: Mapping[str, Tensor], window: Window) -> np.ndarray:
    reference = next(iter(shells.values())).model
    ids = torch.tensor(window.ids, device=reference.device)
    step = _slice_length(next(iter(shells.values())))
    sums = np.zeros((len(shells), 3))
    for start in range(window.first_scored, len(ids), step):
        targets = ids[start : start + step, None]
        for m, (name, shell) in enumerate(shells.items()):
            # The stream at one position predicts the token at the next.
            logits = shell.logits(streams[name][None, start - 1 : start - 1 + len(targets)])[0]
            log_q = logits.to(reference.device).float().log_softmax(-1)
            loss, best = -float(log_q.gather(1, targets).sum()), log_q.argmax(-1)
            if m == 0:
                log_p, expected, kl = log_q, best, 0.0
                p = log_p.exp() if len(shells) > 1 else log_p
            else:
                # A token that both rule out gives 0 × NaN, which counts for nothing.
                kl = float(log_q.neg_().add_(log_p).mul_(p).nansum())
            if not np.isfinite(loss + kl):
                raise non_finite_error(name, shell.model, ids[None], reference)
            sums[m] += loss, kl, int((best == expected).sum())
    return sums
