"""How the next token is drawn from a model's logits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from qworkbench.core.errors import real_number, whole_number
from qworkbench.inference.logits_processors import LogitsProcessors
from qworkbench.models.loaded import LoadedModel


@dataclass(frozen=True)
class Sampling:
    """A temperature of 0 always takes the most likely token."""

    max_new_tokens: int = 128
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    top_k: int | None = None
    processors: LogitsProcessors | None = None

    def __post_init__(self) -> None:
        whole_number("max_new_tokens", self.max_new_tokens, 1)
        real_number("temperature", self.temperature, 0)
        real_number("top_p", self.top_p, 0, 1)
        whole_number("seed", self.seed, 0, 2**63 - 1)
        if self.top_k is not None:
            whole_number("top_k", self.top_k, 1)


class Sampler(LogitsProcessor):
    """Sampling by the Gumbel-max trick: add noise to the logits, and let the decoder take the largest.

    With one seed, every model gets the same noise at each position. So replies part only where the
    models' predictions do, and never because one of them drew a different random number.
    """

    def __init__(self, sampling: Sampling, start: int = 0, stops: Sequence[int] = ()) -> None:
        """Logits processors need the prompt's length, `start`, and the tokens that end a reply."""
        self.sampling = sampling
        self.start, self.stops = start, stops
        self._generator: torch.Generator | None = None

    def __call__(self, ids: Any, logits: Tensor) -> Tensor:
        """Nothing here waits for the device."""
        logits = logits.float()
        if processors := self.sampling.processors:
            logits = processors.apply(logits, ids if isinstance(ids, list) else ids[0].tolist(), self.start, self.stops)
        if self.sampling.temperature == 0:
            return logits
        logits = (logits - logits.max()) / max(self.sampling.temperature, 1e-6)
        if self.sampling.top_k:
            logits = TopKLogitsWarper(self.sampling.top_k)(ids, logits)
        if self.sampling.top_p < 1:
            logits = TopPLogitsWarper(self.sampling.top_p)(ids, logits)
        device = logits.device if logits.is_cuda else torch.device("cpu")
        self._generator = self._generator or torch.Generator(device).manual_seed(int(self.sampling.seed))
        waits = torch.empty(logits.shape, dtype=torch.float32, device=device).exponential_(generator=self._generator)
        return logits - waits.clamp(min=1e-30).log().to(logits.device)


def configured_stop_ids(loaded: LoadedModel) -> list[int]:
    """Those of the generation config, which are all that transformers stops at."""
    configured = loaded.model.generation_config.eos_token_id
    ids = configured if isinstance(configured, list | tuple) else [configured]
    return [int(token) for token in ids if token is not None]


def stop_ids(loaded: LoadedModel) -> list[int]:
    ids = [*configured_stop_ids(loaded), loaded.tokenizer.eos_token_id]
    return list(dict.fromkeys(int(token) for token in ids if token is not None))
