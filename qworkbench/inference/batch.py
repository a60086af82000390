"""Greedy replies to several prompts at once. A step reads every weight, so many cost little more than one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList

from qworkbench.hardware.attention import fused_attention
from qworkbench.inference.decoder import without_defaults
from qworkbench.inference.engine import Engine
from qworkbench.inference.generation import Sampling, stop_ids
from qworkbench.inference.request import Request
from qworkbench.models.loaded import LoadedModel


@dataclass(frozen=True)
class Continuation:
    """The tokens that a model wrote. If it `stopped` by itself, the last is its stop token."""

    ids: tuple[int, ...]
    stopped: bool


def greedy_batch(
    loaded: LoadedModel, prompts: Sequence[Sequence[int]], max_new_tokens: int, tick: Callable[[], None]
) -> list[Continuation]:
    """`tick` is called at every step."""
    with Engine(loaded) as engine:
        if engine.decoder.path == "stock":  # it would read a streamed model's files once for each prompt and token
            return _padded_batch(loaded, prompts, max_new_tokens, tick)
        requests = [engine.add(Request(prompt, Sampling(max_new_tokens), stop_ids(loaded))) for prompt in prompts]
        while engine:
            tick()
            engine.step_or_raise()
    return [Continuation(tuple(request.written), request.finish == "stop") for request in requests]


def _padded_batch(
    loaded: LoadedModel, prompts: Sequence[Sequence[int]], max_new_tokens: int, tick: Callable[[], None]
) -> list[Continuation]:
    stops, longest, device = stop_ids(loaded), max(map(len, prompts)), loaded.model.device
    # Padded on the left, so that all rows end together. The mask hides what they are padded with.
    padded = [[*prompt[:1]] * (longest - len(prompt)) + [*prompt] for prompt in prompts]
    mask = [[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    with fused_attention(device, loaded.model.dtype):
        written = without_defaults(loaded.model, stops).generate(
            input_ids=torch.tensor(padded, device=device),
            attention_mask=torch.tensor(mask, device=device),
            max_new_tokens=max_new_tokens,
            logits_processor=LogitsProcessorList([_Ticking(tick)]),
            use_cache=True,
        )
    return [_until_stop(row, stops) for row in written[:, longest:].tolist()]


def _until_stop(ids: list[int], stops: Sequence[int]) -> Continuation:
    end = next((count for count, token in enumerate(ids, 1) if token in stops), None)
    return Continuation(tuple(ids[:end]), end is not None)


class _Ticking(LogitsProcessor):
    def __init__(self, tick: Callable[[], None]) -> None:
        self._tick = tick

    def __call__(self, ids: Tensor, logits: Tensor) -> Tensor:
        self._tick()
        return logits
