"""More calibration text, written by the model itself.

Most of it goes on from scraps of the calibration, so it is more text of that kind. A chat model also writes
chats: given only the opening of a user's turn, it makes up the question as well as the answer.
"""

import math
from collections.abc import Callable, Sequence
from itertools import takewhile

import torch
from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList, PreTrainedTokenizerBase

from qworkbench.core.errors import NumericalError, TextError
from qworkbench.data.chats import has_template, templated_ids
from qworkbench.data.tokens import spread
from qworkbench.inference.decoder import without_defaults
from qworkbench.models.images import ImageWindow
from qworkbench.models.loaded import LoadedModel

LENGTH = 256
SCRAP = 48
CHAT_SHARE = 0.25
LIKELIEST = 100  # tokens are drawn from this many, at the model's own odds
BATCH = 64


def write_windows(
    loaded: LoadedModel, calibration: Sequence[Sequence[int]], tokens: int, seed: int, tick: Callable[[int], None]
) -> list[tuple[int, ...]]:
    """Windows of about `tokens` tokens in all. `tick` is told how many there are so far."""
    length = min(loaded.window_length(LENGTH), max(tokens, 2))
    count = max(1, round(tokens / length))
    opening = chat_opening(loaded)
    chats = round(CHAT_SHARE * count) if opening else 0
    prompts: list[Sequence[int]] = [opening[: length - 1]] * chats
    prompts += _scraps(calibration, count - chats, min(SCRAP, length // 2))

    model = without_defaults(loaded.model, stops=())  # so that every window comes to its full length
    sampler = _Sampler(seed, loaded.name, tick)
    windows: list[tuple[int, ...]] = []
    for size in sorted({len(prompt) for prompt in prompts}):
        alike = torch.tensor([prompt for prompt in prompts if len(prompt) == size])
        for ids in alike.tensor_split(math.ceil(len(alike) / BATCH)):
            ids, sampler.before = ids.to(model.device), len(windows) * length
            written = model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=length - size,
                logits_processor=LogitsProcessorList([sampler]),
                use_cache=True,
            )
            windows += map(tuple, written.tolist())
    return windows


def chat_opening(loaded: LoadedModel) -> list[int]:
    """How a chat starts. It is empty without a template that works, and leaves room for the chat itself."""
    try:
        opening = opening_ids(loaded.tokenizer) if has_template(loaded.tokenizer) else []
    except TextError:
        return []
    return opening if 2 * len(opening) <= loaded.window_length(LENGTH) else []


def opening_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """What the template writes before the user's first word."""
    one, other = (templated_ids(tokenizer, [{"role": "user", "content": word}], to_answer=False) for word in "A9")
    shared = [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]
    return shared or one[:1]


def _scraps(windows: Sequence[Sequence[int]], count: int, size: int) -> list[Sequence[int]]:
    """Each starts with its window's first token, which is BOS for a model that needs one."""
    scraps = [
        [window[0], *window[start + 1 : start + size]]
        for window in windows
        if not isinstance(window, ImageWindow)
        for start in range(0, max(1, len(window) - size + 1), size)
    ]
    chosen = spread(scraps, count)
    return [chosen[index % len(chosen)] for index in range(count)]


class _Sampler(LogitsProcessor):
    """Draws with a generator of its own, and leaves `generate` only that token to take."""

    def __init__(self, seed: int, name: str, tick: Callable[[int], None]) -> None:
        self.before = 0
        self._generator = torch.Generator().manual_seed(seed)
        self._name = name
        self._tick = tick

    def __call__(self, ids: Tensor, logits: Tensor) -> Tensor:
        self._tick(self.before + ids.numel())
        top, tokens = logits.float().topk(min(LIKELIEST, logits.shape[-1]))
        odds = top.softmax(-1).cpu()
        if not odds.isfinite().all():
            raise NumericalError(
                f"{self._name} gave NaN or infinite logits while it wrote calibration text.",
                "If it runs in float16, load it with dtype='bfloat16'.",
            )
        drawn = torch.multinomial(odds, 1, generator=self._generator).to(logits.device)
        return torch.zeros_like(logits).scatter_(1, tokens.gather(1, drawn), 1.0)
