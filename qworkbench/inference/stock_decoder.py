"""Decode any model at all, one sequence after another, on transformers' own cache."""

import sys
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import Cache, LogitsProcessorList, PreTrainedModel

from qworkbench.hardware.attention import fused_attention
from qworkbench.inference.decoder import Decoder, Feed, Slot, without_defaults
from qworkbench.inference.families import fixed_rope_length


class StockDecoder(Decoder):
    """It asks `generate` for one token, since that knows how each family is to be called."""

    path = "stock"

    def __init__(self, model: PreTrainedModel, reason: str) -> None:
        super().__init__(model)
        self.note = f"transformers' own forward pass, because {reason}."
        # Some recurrent blocks take only single tokens after the first pass, and some ropes go by its length.
        in_one_pass = getattr(model, "_is_stateful", False) or fixed_rope_length(model) < sys.maxsize
        self.chunk = sys.maxsize if in_one_pass else 256

    def rewind(self, slot: Slot, length: int) -> None:
        if not length or not all(_cut(cache, len(slot.tokens) - length) for cache in (slot.cache or {}).values()):
            slot.cache, length = None, 0
        super().rewind(slot, length)

    def _forward(self, feeds: Sequence[Feed]) -> list[Tensor]:
        model, found = without_defaults(self.model, stops=()), []

        def keep(ids: Tensor, logits: Tensor) -> Tensor:
            found.append(logits)
            return logits

        for slot, tokens in feeds:
            ids = torch.tensor([[*slot.tokens, *tokens]], device=model.device)
            with fused_attention(model.device, model.dtype):
                output = model.generate(
                    input_ids=ids,
                    attention_mask=torch.ones_like(ids),
                    max_new_tokens=1,
                    logits_processor=LogitsProcessorList([keep]),
                    use_cache=True,
                    return_dict_in_generate=True,
                    **slot.cache or {},
                )
            # The argument's name depends on the version of transformers; it is the name it came back under.
            slot.cache = {key: value for key, value in output.items() if isinstance(value, Cache)}
        return found


def _cut(cache: Cache, tokens: int) -> bool:
    """Drop a cache's last tokens. A sliding window or a recurrent state has forgotten what came before them."""
    if tokens and (any(cache.is_sliding) or not getattr(cache, "is_croppable", False)):
        return False
    if tokens:
        cache.crop(-tokens)
    return True
