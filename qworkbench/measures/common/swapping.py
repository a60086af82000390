"""Put one model's layers into another, and measure the KL from the original that results.

A trial starts at the block that it changes, from the stream that the unchanged model has there. So the blocks
before it are run once for all the trials, and not once for each.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from qworkbench.hardware.devices import free_memory
from qworkbench.measures.common.predictions import log_probabilities
from qworkbench.models.finite import non_finite_error
from qworkbench.models.loaded import vocabulary_of
from qworkbench.models.structure.blocks import Structure
from qworkbench.models.structure.catcher import BlockInputCatcher

Trial = Mapping[str, nn.Module]  # by layer name, what stands in for each. They lie in one block
MOST_OF_FREE_MEMORY = 0.05


class Judge:
    """The original's predictions at `places` in each of some windows.

    They take a whole vocabulary for each token. Where memory is short, the head makes them again for each trial.
    """

    @torch.no_grad()
    def __init__(self, original: PreTrainedModel, windows: Sequence[Sequence[int]], places: slice) -> None:
        self.original, self._places = original, places
        self.windows = [torch.tensor([window]) for window in windows]
        self._catcher = BlockInputCatcher(original)
        self._streams = [self._catcher.final_stream(ids)[0, places] for ids in self.windows]
        needed = sum(map(len, self._streams)) * vocabulary_of(original) * torch.float32.itemsize
        fits = needed <= MOST_OF_FREE_MEMORY * free_memory(original.device)
        self._kept = [list(each) for each in self._predictions()] if fits else []

    def _predictions(self) -> list[Iterator[Tensor]]:
        return [log_probabilities(self._catcher, stream) for stream in self._streams]

    def kl(self, catcher: BlockInputCatcher, final_streams: Sequence[Tensor]) -> float:
        total, tokens = 0.0, 0
        for stream, expected in zip(final_streams, self._kept or self._predictions(), strict=True):
            for log_q, log_p in zip(log_probabilities(catcher, stream[0, self._places]), expected, strict=True):
                if log_q.isnan().any():
                    return float("nan")
                total, tokens = total + float(token_kl(log_p, log_q).sum()), tokens + len(log_p)
        return total / tokens


def token_kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    """KL(p ‖ q) for each row. A token that both rule out gives 0 × NaN, which counts for nothing."""
    return (log_p - log_q.to(log_p.device)).mul_(log_p.exp()).nansum(-1).clamp_(min=0)


@torch.no_grad()
def run_trials(
    name: str, model: PreTrainedModel, structure: Structure, judge: Judge, trials: Sequence[Trial]
) -> Iterator[float]:
    """Each trial's KL. They must be in the order of their blocks, after any empty one: the model as it is."""
    catcher = BlockInputCatcher(model)
    streams, calls = (list(each) for each in zip(*map(catcher.enter, judge.windows), strict=True))
    block_of = {layer.name: index for index, block in enumerate(structure.blocks) for layer in block.all_layers}

    def through(streams: list[Tensor], blocks: range) -> list[Tensor]:
        for index in blocks:
            streams = [own[index](catcher.blocks[index], stream) for own, stream in zip(calls, streams, strict=True)]
        return streams

    reached = 0
    for trial in trials:
        start = min((block_of[layer] for layer in trial), default=0)
        assert start >= reached
        streams, reached = through(streams, range(reached, start)), start
        own = {layer: catcher.model.get_submodule(layer) for layer in trial}
        for layer, stand_in in trial.items():
            catcher.model.set_submodule(layer, stand_in)
        kl = judge.kl(catcher, through(streams, range(start, len(catcher.blocks))))
        if not math.isfinite(kl):
            raise non_finite_error(name, catcher.model, judge.windows[0], judge.original)
        for layer, module in own.items():
            catcher.model.set_submodule(layer, module)
        yield kl
