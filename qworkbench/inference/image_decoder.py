"""Write the tokens that follow a prompt with images."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import Cache, PreTrainedModel

from qworkbench.inference.decoder import Decoder, Scorer, cache_argument
from qworkbench.models.images import ImageWindow, ids_of, run_model
from qworkbench.models.loaded import shared_copy


class ImageDecoder(Decoder):
    """It serves one prompt: equal tokens may stand for different images, so no other can share its cache."""

    path = "stock"
    note = "transformers' own forward pass, because the prompt has an image."

    def __init__(self, model: PreTrainedModel, prompt: ImageWindow) -> None:
        super().__init__()
        self._model, self._prompt = shared_copy(model), prompt  # some families note an image's size on the model
        self._cache: dict[str, Any] = {}

    @torch.no_grad()
    def _extend(
        self, ids: Sequence[int], known: int, held: int, count: int, scorer: Scorer, stops: Sequence[int]
    ) -> list[int]:
        model, so_far = self._model, list(ids)
        while True:
            if self._cache:
                output = model(input_ids=ids_of(so_far[-1:], model.device), use_cache=True, **self._cache)
            else:
                output = run_model(model, ids_of(self._prompt), use_cache=True, logits_to_keep=1)
            self._cache = {cache_argument(model): next(each for each in output.values() if isinstance(each, Cache))}
            so_far.append(int(scorer(so_far, output.logits[:, -1]).argmax()))
            if so_far[-1] in stops or len(so_far) == len(ids) + count:
                return so_far[len(ids) :]
