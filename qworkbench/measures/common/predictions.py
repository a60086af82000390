"""Run models on windows, and compare their predictions, a slice of the logits at a time."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from qworkbench.data.evaluation import Window
from qworkbench.hardware.containers import is_short_of_memory
from qworkbench.hardware.devices import at_once, free_memory
from qworkbench.models.finite import non_finite_error
from qworkbench.models.images import ImageWindow, stacked
from qworkbench.models.loaded import vocabulary_of, working_copy
from qworkbench.models.offload import is_streamed
from qworkbench.models.structure.catcher import BlockInputCatcher

# The logits of a whole window can outweigh a small model, so only this many exist at a time on a CPU.
LOGITS_PER_SLICE = 2**23
MOST_STREAM_BYTES = 2**28
# What is kept of the original, so that the next variant is scored without running it again.
CACHE_SHARE_OF_FREE_MEMORY, MOST_CACHE_BYTES = 0.05, 2**30


def windows_at_once(models: Collection[PreTrainedModel], length: int) -> int:
    """A streamed model is read once for as many windows as there is room for."""
    if not any(map(is_streamed, models)):
        return 1
    each = sum(length * model.config.get_text_config().hidden_size * model.dtype.itemsize for model in models)
    return min(MOST_STREAM_BYTES, *(free_memory(model.device) // 8 for model in models)) // each


def has_room(cache: Mapping[Any, Tensor], stream: Tensor) -> bool:
    room = min(MOST_CACHE_BYTES, CACHE_SHARE_OF_FREE_MEMORY * free_memory(torch.device("cpu")))
    return stream.nbytes + sum(each.nbytes for each in cache.values()) <= room


def final_streams(
    catcher: BlockInputCatcher, windows: Sequence[Window], batch_size: int, tick: Callable[[], None]
) -> list[Tensor]:
    """(tokens, width) for each window."""
    batches = [stacked([window.ids for window in batch]) for batch in _batches(windows, batch_size)]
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
    for _, run in groupby(
        windows, key=lambda window: id(window) if isinstance(window.ids, ImageWindow) else len(window.ids)
    ):
        alike = list(run)
        yield from (alike[start : start + size] for start in range(0, len(alike), size))


def log_probabilities(catcher: BlockInputCatcher, stream: Tensor) -> Iterator[Tensor]:
    """The predictions from a final stream of (tokens, width), in float32, some tokens at a time."""
    for part in stream.split(_slice_length(catcher)):
        yield catcher.logits(part[None])[0].float().log_softmax(-1)


def _slice_length(catcher: BlockInputCatcher) -> int:
    most = LOGITS_PER_SLICE // (8 if is_short_of_memory() else 1)
    return max(1, at_once(most, catcher.model.device) // vocabulary_of(catcher.model))


def window_sums(
    catchers: Mapping[str, BlockInputCatcher], streams: Mapping[str, Tensor], window: Window
) -> dict[str, np.ndarray]:
    reference = next(iter(catchers.values())).model
    ids = torch.tensor(window.ids, device=reference.device)
    step = _slice_length(next(iter(catchers.values())))
    sums = []
    for start in range(window.first_scored, len(ids), step):
        targets = ids[start : start + step, None]
        for m, (name, catcher) in enumerate(catchers.items()):
            # The stream at one position predicts the token at the next.
            logits = catcher.logits(streams[name][None, start - 1 : start - 1 + len(targets)])[0]
            log_q = logits.to(reference.device).float().log_softmax(-1)
            loss, best = -log_q.gather(1, targets).sum(), log_q.argmax(-1)
            if m == 0:
                log_p, expected, kl = log_q, best, torch.zeros_like(loss)
                p = log_p.exp() if len(catchers) > 1 else log_p
            else:
                # A token that both rule out gives 0 × NaN, which counts for nothing.
                kl = log_q.neg_().add_(log_p).mul_(p).nansum()
            sums += [loss, kl, (best == expected).sum().float()]
    # Only now is the device waited for.
    totals = np.array(torch.stack(sums).tolist() if sums else []).reshape(-1, len(catchers), 3).sum(0)
    for (name, catcher), total in zip(catchers.items(), totals, strict=True):
        if not np.isfinite(total).all():
            raise non_finite_error(name, catcher.model, ids[None], reference)
    return dict(zip(catchers, totals, strict=True))
