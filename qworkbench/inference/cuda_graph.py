"""Decode under a CUDA graph.

For one token, a model launches over a thousand small kernels, and Python takes longer to launch each than the
GPU takes to run it. A graph records the launches once and replays them in one call. It records addresses and
shapes too, so there is one for each size of batch, and they are all made again when the cache moves.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from qworkbench.hardware.trust import trusted
from qworkbench.inference.batched_decoder import NOTE, BatchedDecoder
from qworkbench.kernels.gpu.graphs import captured


class GraphDecoder(BatchedDecoder):
    path = "graph"

    @staticmethod
    def obstacle(model: PreTrainedModel) -> str | None:
        if any(name.endswith(".experts") for name, _ in model.named_modules()):
            return "the host chooses its experts, which a CUDA graph cannot record"
        return None

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        self.note = "The model's own forward pass on a static cache, replayed as a CUDA graph."
        # By the number of rows: the graph, and the tensors that it reads and writes.
        self._graphs: dict[int, tuple[Callable[[], None], Tensor, Tensor]] = {}

    def step(self, inputs: Tensor) -> Tensor:
        rows = inputs.shape[1]
        is_new = self.path == "graph" and rows not in self._graphs
        if is_new and not trusted("Recording a CUDA graph", partial(self._capture, inputs)):
            self.path, self.note = "batched", NOTE.format("a CUDA graph could not be recorded")
        if rows not in self._graphs:
            return super().step(inputs)
        replay, given, logits = self._graphs[rows]
        given.copy_(inputs, non_blocking=True)
        replay()
        return logits

    def cache_moved(self) -> None:
        self._graphs.clear()

    def _capture(self, inputs: Tensor) -> bool:
        given = inputs.to(self.cache.device, copy=True)
        vocabulary = self.model.get_output_embeddings().out_features
        logits = torch.zeros(given.shape[1], vocabulary, dtype=torch.float32, device=given.device)

        def work() -> None:
            logits.copy_(self.decode(given))

        self._graphs[len(logits)] = captured(work, given.device), given, logits
        return True
