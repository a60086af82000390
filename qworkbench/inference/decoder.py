"""A decoder writes a model's next tokens, and keeps the cache of what it has read.

`StockDecoder` works for any model. The fast ones do so for one shape of model, and `decoder_choice` picks among them.
"""

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, GenerationConfig, LogitsProcessorList, PreTrainedModel

# From the ids so far and the logits (1, vocabulary), to scores whose largest is the next token.
Scorer = Callable[[Any, Tensor], Tensor]
SMALLEST_CACHE = 256


class Decoder:
    """`path` names it to the user, and `note` says what it is or why it was chosen."""

    path: str
    note: str

    def __init__(self) -> None:
        self.cached: list[int] = []  # the tokens whose keys and values it holds

    def extend(self, ids: Sequence[int], count: int, scorer: Scorer, stops: Sequence[int]) -> list[int]:
        """Up to `count` tokens that follow `ids`. Whatever start of `ids` is cached is not read again."""
        pairs = zip(self.cached, ids[:-1], strict=False)  # the last token has to be read, for its logits
        known = next((i for i, (old, new) in enumerate(pairs) if old != new), min(len(self.cached), len(ids) - 1))
        held, self.cached = len(self.cached), []  # if we are interrupted, nothing in the cache is trusted
        tokens = self._extend(ids, known, held, count, scorer, stops)
        self.cached = [*ids, *tokens[:-1]]
        return tokens

    def _extend(
        self, ids: Sequence[int], known: int, held: int, count: int, scorer: Scorer, stops: Sequence[int]
    ) -> list[int]:
        """The cache holds `held` tokens, of which the first `known` are those of `ids`."""
        raise NotImplementedError


class StockDecoder(Decoder):
    """transformers' own `generate`, called again and again on one cache."""

    path = "stock"

    def __init__(self, model: PreTrainedModel, reason: str) -> None:
        super().__init__()
        self.note = f"transformers' own forward pass, because {reason}."
        self._model = model
        self._cache: dict[str, Any] = {}

    def _extend(
        self, ids: Sequence[int], known: int, held: int, count: int, scorer: Scorer, stops: Sequence[int]
    ) -> list[int]:
        if not known or not all(_cut(cache, held - known) for cache in self._cache.values()):
            self._cache = {}
        model = without_defaults(self._model, stops)
        given = torch.tensor([ids], device=model.device)
        output = model.generate(
            input_ids=given,
            attention_mask=torch.ones_like(given),
            max_new_tokens=count,
            logits_processor=LogitsProcessorList([scorer]),
            use_cache=True,
            return_dict_in_generate=True,
            **self._cache,
        )
        # The argument's name depends on the version of transformers; it is the name it came back under.
        self._cache = {key: value for key, value in output.items() if isinstance(value, Cache)}
        return output.sequences[0, len(ids) :].tolist()


def without_defaults(model: PreTrainedModel, stops: Sequence[int]) -> PreTrainedModel:
    """The same layers, without the model's own sampling defaults, so that all models are sampled alike."""
    model = copy.copy(model)
    # We never pad, but `generate` asks for a pad token.
    model.generation_config = GenerationConfig(eos_token_id=list(stops) or None, pad_token_id=stops[0] if stops else 0)
    return model


def cache_argument(model: PreTrainedModel) -> str:
    """The name under which a forward pass takes its cache. It differs between releases of transformers."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def _cut(cache: Cache, tokens: int) -> bool:
    """Drop a cache's last tokens. A sliding window or a recurrent state has forgotten what came before them."""
    if tokens and (any(cache.is_sliding) or not getattr(cache, "is_croppable", False)):
        return False
    if tokens:
        cache.crop(-tokens)
    return True


class FastDecoder(Decoder):
    """Reads a prompt with the stock forward, where products outweigh Python, and single tokens by `step`.

    keys, values: (blocks, kv heads, capacity, head size). They keep their place in memory until they are outgrown.
    """

    def __init__(self, model: PreTrainedModel, cache_dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model
        config, head_size = model.config, model.model.layers[0].self_attn.head_dim
        shape = (config.num_hidden_layers, config.num_key_value_heads, 0, head_size)
        self.keys = self.values = torch.zeros(shape, dtype=cache_dtype, device=model.device)
        self._filled = 0
        self.cache_argument = cache_argument(model)

    def step(self, token: int, position: int) -> Tensor:
        """The logits (1, vocabulary) after one token. The next step overwrites them."""
        raise NotImplementedError

    def cache_moved(self) -> None:
        """`keys` and `values` are new, larger tensors."""
        raise NotImplementedError

    @torch.inference_mode(False)  # or the cache could not be written to later, outside that mode
    @torch.no_grad()
    def logits_after(self, ids: Sequence[int], known: int) -> Tensor:
        if len(ids) > self.keys.shape[2]:
            more = max(SMALLEST_CACHE, 2 ** (len(ids) - 1).bit_length()) - self.keys.shape[2]
            self.keys, self.values = (torch.nn.functional.pad(old, (0, 0, 0, more)) for old in (self.keys, self.values))
            self.cache_moved()
        if known < self._filled:  # a mask hides what is left over from a longer text, unless that is NaN
            self.keys[:, :, known : self._filled] = self.values[:, :, known : self._filled] = 0
        self._filled = len(ids)
        if known == len(ids) - 1:
            return self.step(ids[-1], known)
        cache, dtype = DynamicCache(), self.model.dtype
        for block in range(len(self.keys) if known else 0):
            cache.update(*(held[block, None, :, :known].to(dtype) for held in (self.keys, self.values)), block)
        new = torch.tensor([ids[known:]], device=self.keys.device)
        logits = self.model(input_ids=new, use_cache=True, logits_to_keep=1, **{self.cache_argument: cache}).logits
        for block, layer in enumerate(cache.layers):
            self.keys[block, :, known : len(ids)] = layer.keys[0, :, known:]
            self.values[block, :, known : len(ids)] = layer.values[0, :, known:]
        return logits[:, -1]

    def _extend(
        self, ids: Sequence[int], known: int, held: int, count: int, scorer: Scorer, stops: Sequence[int]
    ) -> list[int]:
        so_far = list(ids)
        while True:
            so_far.append(_largest(scorer(so_far, self.logits_after(so_far, known))))
            known = len(so_far) - 1
            if so_far[-1] in stops or len(so_far) == len(ids) + count:
                return so_far[len(ids) :]


def _largest(scores: Tensor) -> int:
    # On a CPU, NumPy's argmax is ten times faster than torch's.
    return int((scores.numpy() if scores.is_cpu else scores).argmax())
