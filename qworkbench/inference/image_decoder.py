"""Decode what follows a prompt with images."""

import sys
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from qworkbench.inference.decoder import Decoder, Feed, cache_argument
from qworkbench.models.images import ImageWindow, ids_of, run_model
from qworkbench.models.loaded import shared_copy


class ImageDecoder(Decoder):
    """It serves one prompt: equal tokens may stand for different images, so no other can share its cache."""

    path = "stock"
    note = "transformers' own forward pass, because the prompt has an image."
    chunk = sys.maxsize

    def __init__(self, model: PreTrainedModel, prompt: ImageWindow) -> None:
        super().__init__(shared_copy(model))  # some families note an image's size on the model
        self._prompt = prompt

    @torch.no_grad()
    def _forward(self, feeds: Sequence[Feed]) -> list[Tensor]:
        model, ((slot, tokens),) = self.model, feeds
        if slot.tokens:
            output = model(input_ids=ids_of(tokens, model.device), use_cache=True, **slot.cache)
        else:
            window = self._prompt.followed_by(written) if (written := tokens[len(self._prompt) :]) else self._prompt
            output = run_model(model, ids_of(window), use_cache=True, logits_to_keep=1)
        slot.cache = {cache_argument(model): next(each for each in output.values() if isinstance(each, Cache))}
        return [output.logits[:, -1]]
