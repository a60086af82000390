"""Perplexity, KL from the original and top-1 agreement, all from one pass of each model."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from qworkbench.core.errors import warn, whole_number
from qworkbench.core.progress import OnProgress, Progress
from qworkbench.data.evaluation import Evaluation, Window
from qworkbench.hardware.devices import explaining_memory_errors, free_memory, is_out_of_memory, release_memory
from qworkbench.hardware.process_group import process_group
from qworkbench.models.finite import non_finite_error
from qworkbench.models.loaded import vocabulary_of, working_copy
from qworkbench.models.offload import is_streamed
from qworkbench.models.structure.catcher import BlockInputCatcher
from qworkbench.models.structure.probe import check_causal
from qworkbench.results.perplexity import Score, Scores

# The logits of a whole window can outweigh a small model, so only this many exist at a time.
LOGITS_PER_SLICE = 2**23
MOST_STREAM_BYTES = 2**28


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
    shells = {name: BlockInputCatcher(model) for name, model in models.items()}
    check_causal(next(iter(shells.values())))
    tokens = np.array([len(window.ids) - window.first_scored for window in text.windows])
    sums = np.zeros((len(models), 3, len(tokens)))  # loss, KL and agreements, for each model and window
    own, notices = list(process_group().share(range(len(tokens)))), list(text.notices)

    def scores_of(windows: Sequence[int]) -> Scores:
        protocol = replace(text.protocol, windows=len(windows))
        entries = {name: Score(protocol, tokens[windows], *sums[m][:, windows]) for m, name in enumerate(models)}
        return Scores(entries, {name: colours.get(name, 0) for name in models}, protocol, tuple(notices))

    done, at_once = 0, _windows_at_once(models.values(), text.protocol.seq_len)
    report(Progress("Scoring", 0, len(own), "windows"))
    with explaining_memory_errors("Lower seq_len, or remove some variants."):
        while done < len(own):
            windows = [text.windows[index] for index in own[done : done + max(at_once, batch_size)]]

            def tick(done: int = done) -> None:
                report(Progress("Scoring", done, len(own), "windows"))

            try:
                streams = {name: _final_streams(catcher, windows, batch_size, tick) for name, catcher in shells.items()}
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error) or len(windows) == 1:
                    raise
                batch_size, at_once, streams = max(1, min(batch_size, len(windows)) // 2), len(windows) // 2, {}
            if not streams:
                release_memory()
                notices[len(text.notices) :] = [f"The device ran out of memory, so batch_size became {batch_size}."]
                continue
            for row, window in enumerate(windows):
                sums[:, :, own[done]] = _window_sums(shells, {name: s[row] for name, s in streams.items()}, window)
                done += 1
                report(Progress("Scoring", done, len(own), "windows", scores_of(own[:done])))
            del streams
    warn(notices[len(text.notices) :])
    sums = process_group().sum(torch.from_numpy(sums)).numpy()
    return scores_of(list(range(len(tokens))))


def _windows_at_once(models: Collection[PreTrainedModel], length: int) -> int:
    """A streamed model is read once for as many windows as there is room for."""
    if not any(map(is_streamed, models)):
        return 1
    each = sum(length * model.config.get_text_config().hidden_size * model.dtype.itemsize for model in models)
    return min(MOST_STREAM_BYTES, *(free_memory(model.device) // 8 for model in models)) // each


def _final_streams(
    catcher: BlockInputCatcher, windows: Sequence[Window], batch_size: int, tick: Callable[[], None]
) -> list[Tensor]:
    """(tokens, width) for each window."""
    batches = [torch.tensor([window.ids for window in batch]) for batch in _batches(windows, batch_size)]
    if not is_streamed(catcher.model):
        return [stream for ids in batches for stream in catcher.final_stream(ids)]
    streams, calls = (list(each) for each in zip(*map(catcher.enter, batches), strict=True))
    for index, block in enumerate(catcher.blocks):
        tick()
        block = working_copy(block, catcher.model.device, catcher.model.dtype)
        for stream, own in zip(streams, calls, strict=True):
            stream.copy_(own[index](block, stream))
    return [row for stream in streams for row in stream]


def _batches(windows: Sequence[Window], size: int) -> Iterator[list[Window]]:
    for _, run in groupby(windows, key=lambda window: len(window.ids)):
        alike = list(run)
        yield from (alike[start : start + size] for start in range(0, len(alike), size))


def log_probabilities(catcher: BlockInputCatcher, stream: Tensor) -> Iterator[Tensor]:
    """The predictions from a final stream of (tokens, width), in float32, some tokens at a time."""
    for part in stream.split(_slice_length(catcher)):
        yield catcher.logits(part[None])[0].float().log_softmax(-1)


def _slice_length(catcher: BlockInputCatcher) -> int:
    return max(1, LOGITS_PER_SLICE // vocabulary_of(catcher.model))


def _window_sums(shells: Mapping[str, BlockInputCatcher], streams: Mapping[str, Tensor], window: Window) -> np.ndarray:
    reference = next(iter(shells.values())).model
    ids = torch.tensor(window.ids, device=reference.device)
    step = _slice_length(next(iter(shells.values())))
    sums = np.zeros((len(shells), 3))
    for start in range(window.first_scored, len(ids), step):
        targets = ids[start : start + step, None]
        for m, (name, catcher) in enumerate(shells.items()):
            # The stream at one position predicts the token at the next.
            logits = catcher.logits(streams[name][None, start - 1 : start - 1 + len(targets)])[0]
            log_q = logits.to(reference.device).float().log_softmax(-1)
            loss, best = -float(log_q.gather(1, targets).sum()), log_q.argmax(-1)
            if m == 0:
                log_p, expected, kl = log_q, best, 0.0
                p = log_p.exp() if len(shells) > 1 else log_p
            else:
                # A token that both rule out gives 0 × NaN, which counts for nothing.
                kl = float(log_q.neg_().add_(log_p).mul_(p).nansum())
            if not np.isfinite(loss + kl):
                raise non_finite_error(name, catcher.model, ids[None], reference)
            sums[m] += loss, kl, int((best == expected).sum())
    return sums
