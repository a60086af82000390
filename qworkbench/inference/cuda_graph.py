"""Decode under a CUDA graph.

For one token, a model launches over a thousand small kernels, and Python takes longer to launch each than the
GPU takes to run it. A graph records the launches once and replays them in one call. It records addresses and
shapes too, so the token, its position and the cache each have to stay in one tensor of one size.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from qworkbench.inference.decoder import FastDecoder
from qworkbench.kernels.gpu.graphs import captured


class GraphDecoder(FastDecoder):
    path = "graph"
    note = "The model's own forward pass on a static cache, replayed as a CUDA graph."

    @staticmethod
    def obstacle(model: PreTrainedModel) -> str | None:
        attention = model.config._attn_implementation
        return None if attention in ("sdpa", "eager") else f"its attention is {attention}, which takes no fixed mask"

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model, model.dtype)
        self._token, self._position = (torch.zeros(1, dtype=torch.long, device=model.device) for _ in range(2))
        self._logits = torch.zeros(1, model.lm_head.out_features, dtype=torch.float32, device=model.device)
        self._replay: Callable[[], None] | None = None

    def step(self, token: int, position: int) -> Tensor:
        self._token.fill_(token)
        self._position.fill_(position)
        if self._replay is None:
            self._replay = captured(self._forward, self.keys.device)
        self._replay()
        return self._logits

    def cache_moved(self) -> None:
        self._replay = None

    def _forward(self) -> None:
        """Nothing here may look at a tensor's values: a replay would not look again."""
        keys = self.keys
        later = torch.arange(keys.shape[2], device=keys.device) > self._position
        mask = keys.new_zeros(1, 1, 1, keys.shape[2]).masked_fill_(later, torch.finfo(keys.dtype).min)
        output = self.model(
            input_ids=self._token[None],
            position_ids=self._position[None],
            attention_mask=mask,
            use_cache=True,
            **{self.cache_argument: _Slots(keys, self.values, self._position)},
        )
        self._logits.copy_(output.logits[:, -1])


class _Slots(Cache):
    """Stores one token at the position that a tensor holds, and returns the whole cache, for the mask to cut."""

    def __init__(self, keys: Tensor, values: Tensor, position: Tensor) -> None:
        super().__init__(layers=[])
        self._held, self._position = (keys, values), position

    def update(self, key: Tensor, value: Tensor, block: int, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        pairs = zip(self._held, (key, value), strict=True)
        return tuple(held[block, None].index_copy_(2, self._position, new) for held, new in pairs)
