"""The original's side of a scorecard. Its replies and hidden states are kept, so that it is run only once."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from qworkbench.core.display import ORIGINAL
from qworkbench.data.evaluation import Window
from qworkbench.inference.batch import Continuation, greedy_batch
from qworkbench.inference.completion import Completion, turns
from qworkbench.inference.generation import Sampling
from qworkbench.measures.common.predictions import final_streams, has_room
from qworkbench.measures.common.statistics import Estimate, positive_mean
from qworkbench.models.finite import non_finite_error
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.structure.catcher import BlockInputCatcher
from qworkbench.models.structure.probe import check_causal

REPLY_TOKENS = 64
TIMED_PROMPT, TIMED_TURNS, TOKENS_PER_TURN = 16, 6, 4


class Reference:
    def __init__(self, loaded: LoadedModel) -> None:
        self.loaded = loaded
        self.catcher = BlockInputCatcher(loaded.model)
        check_causal(self.catcher)
        self._streams: dict[tuple[int, ...], Tensor] = {}
        self._replies: dict[tuple[tuple[int, ...], ...], list[Continuation]] = {}

    @torch.no_grad()
    def streams(self, windows: Sequence[Window], tick: Callable[[], None]) -> list[Tensor]:
        """The final stream of each window."""
        new = [window for window in windows if tuple(window.ids) not in self._streams]
        made = zip(new, final_streams(self.catcher, new, 1, tick) if new else [], strict=True)
        found = {tuple(window.ids): stream for window, stream in made}
        for ids, stream in found.items():
            if not stream.isfinite().all():
                raise non_finite_error(ORIGINAL, self.loaded.model, torch.tensor([ids[:1024]]))
            if has_room(self._streams, stream):
                self._streams[ids] = stream.to("cpu", copy=True)
        return [(self._streams | found)[tuple(window.ids)] for window in windows]

    def replies(self, prompts: Sequence[tuple[int, ...]], tick: Callable[[], None]) -> list[Continuation]:
        if (key := tuple(prompts)) not in self._replies:
            self._replies[key] = replies_of(self.loaded, prompts, self.loaded.context, tick)
        return self._replies[key]

    @cached_property
    def speed(self) -> Estimate | None:
        return decoding_speed(self.loaded, ORIGINAL)


def replies_of(
    loaded: LoadedModel, prompts: Sequence[Sequence[int]], context: int | None, tick: Callable[[], None]
) -> list[Continuation]:
    room = context - max(map(len, prompts)) if context else REPLY_TOKENS
    return greedy_batch(loaded, prompts, min(REPLY_TOKENS, room), tick)


def decoding_speed(loaded: LoadedModel, name: str) -> Estimate | None:
    """Tokens a second for one short reply. Two turns are not timed: they read the prompt and prepare kernels."""
    new = 2 + (1 + TIMED_TURNS) * TOKENS_PER_TURN
    if loaded.context and loaded.context < TIMED_PROMPT + new:
        return None
    prompt = np.linspace(2, loaded.vocabulary // 2, TIMED_PROMPT).astype(int).tolist()
    with closing(
        turns(loaded, Completion(prompt, Sampling(new), ignores_stop_token=True), TOKENS_PER_TURN, name)
    ) as each:
        tokens, seconds = np.array([(len(turn.tokens), turn.seconds) for turn in each])[2:].T
    return positive_mean(tokens, seconds)
