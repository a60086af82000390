"""A decoder runs a model on the new tokens of many sequences at once, and keeps the cache of each.

It chooses no token and knows no text: `engine` does that. `decoder_choice` picks a model's decoder.
"""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel


@dataclass(eq=False)
class Slot:
    """One sequence's place in a decoder. `tokens` are those that it has read, and `cache` is the decoder's own."""

    tokens: list[int] = field(default_factory=list)
    cache: Any = None


# A slot, and the tokens that follow those it has read.
Feed = tuple[Slot, Sequence[int]]


class Decoder:
    """`path` names it to the user, and `note` says what it is or why it was chosen."""

    path: str
    note: str
    chunk: int  # how many tokens of a prompt to read in one step, while others may be waiting
    idle_slots_are_free = True  # whether a slot that is not fed costs a step no time

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model

    def open(self) -> Slot:
        return Slot()

    def close(self, slot: Slot) -> None:
        slot.tokens, slot.cache = [], None

    def rewind(self, slot: Slot, length: int) -> None:
        """Keep no more than the first `length` tokens."""
        del slot.tokens[length:]

    def trim(self) -> None:
        """Give back the memory that the open slots do not need."""

    def cache_bytes(self, lengths: Sequence[int]) -> int:
        """About what sequences of these lengths would take together."""
        blocks, kv_heads, head_size = cache_shape(self.model)
        return sum(lengths) * 2 * blocks * kv_heads * head_size * self.model.dtype.itemsize

    def forward(self, feeds: Sequence[Feed]) -> list[Tensor]:
        """For each feed, the logits (1, vocabulary) after its last token. The next call may overwrite them.

        If it raises, the slots that were fed are good only for closing.
        """
        logits = self._forward(feeds)
        for slot, tokens in feeds:
            slot.tokens += tokens
        return logits

    def _forward(self, feeds: Sequence[Feed]) -> list[Tensor]:
        raise NotImplementedError


def cache_shape(model: PreTrainedModel) -> tuple[int, int, int]:
    """(blocks, kv heads, head size). A model with no attention counts as having one head."""
    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", None) or 1
    head_size = getattr(config, "head_dim", None) or getattr(config, "hidden_size", 0) // heads
    return getattr(config, "num_hidden_layers", 1), getattr(config, "num_key_value_heads", None) or heads, head_size


def without_defaults(model: PreTrainedModel, stops: Sequence[int]) -> PreTrainedModel:
    """The same layers, without the model's own sampling defaults, so that all models are sampled alike."""
    model = copy.copy(model)
    # We never pad, but `generate` asks for a pad token.
    model.generation_config = GenerationConfig(eos_token_id=list(stops) or None, pad_token_id=stops[0] if stops else 0)
    return model


def cache_argument(model: PreTrainedModel) -> str:
    """The name under which a forward pass takes its cache. It differs between releases of transformers."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def sent(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A small tensor on the device. `torch.tensor(values, device=device)` would wait for all of a GPU's work."""
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=device.type == "cuda")
