"""The model's own forward pass, with our attention over a cache that the caller holds.

Each row of a batch is at a position of its own. Nothing here looks at a tensor's values, so a CUDA graph can record it.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from qworkbench.inference.families import attention_cap, windows_of

ATTENTION = "qworkbench_cached"
TOKENS_PER_PASS = 512  # of a prompt. The mask has a row for each of them
# From a block's number and its new keys and values, to all that it has, by position: (rows, kv heads, tokens, size).
Store = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]


@dataclass
class _Pass:
    """What the blocks' attention is told. Masks are made once for each size of window."""

    positions: Tensor
    store: Store
    windows: list[int | None]
    cap: float | None
    masks: dict[int | None, Tensor] = field(default_factory=dict)


class CachedForward:
    """`model` has the same tensors as the one given, whose attention stays as it was."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._windows, self._cap = windows_of(model), attention_cap(model)
        self.model = _with_our_attention(model, {})

    def __call__(self, ids: Tensor, positions: Tensor, store: Store) -> Tensor:
        """ids, positions: (rows, tokens). Returns the logits (rows, vocabulary) after each row's last token."""
        told = _Pass(positions, store, self._windows, self._cap)
        output = self.model(input_ids=ids, position_ids=positions, use_cache=False, logits_to_keep=1, cached_pass=told)
        return output.logits[:, -1]


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, cached_pass: _Pass, **options: Any
) -> tuple[Tensor, None]:
    rows, heads, tokens, size = query.shape
    keys, values = cached_pass.store(module.layer_idx, key, value)
    window, group = cached_pass.windows[module.layer_idx], heads // keys.shape[1]
    if window not in cached_pass.masks:
        behind = cached_pass.positions.repeat(1, group)[:, None, :, None] - torch.arange(
            keys.shape[2], device=keys.device
        )
        hidden = (behind < 0) | (behind >= window) if window else behind < 0
        cached_pass.masks[window] = keys.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
    # Heads that share keys become more queries of one head, so that keys and values are read once and never copied.
    queries, scale = query.reshape(rows, -1, group * tokens, size), options.get("scaling") or size**-0.5
    if cap := cached_pass.cap:
        scores = (queries @ keys.mT * (scale / cap)).tanh() * cap + cached_pass.masks[window]
        attended = scores.softmax(-1, dtype=torch.float32).to(values.dtype) @ values
    else:
        attended = F.scaled_dot_product_attention(queries, keys, values, cached_pass.masks[window], scale=scale)
    return attended.reshape(rows, heads, tokens, size).transpose(1, 2), None


AttentionInterface.register(ATTENTION, _attention)


def _with_our_attention(module: Any, made: dict[int, Any]) -> Any:
    """New modules that hold the very same tensors, since a GPU kernel may keep a second copy of each that it sees."""
    if id(module) in made:
        return made[id(module)]
    twin = made[id(module)] = copy.copy(module)
    twin._parameters, twin._buffers = dict(module._parameters), dict(module._buffers)
    twin._modules = {
        name: None if child is None else _with_our_attention(child, made) for name, child in module._modules.items()
    }
    if isinstance(config := vars(module).get("config"), PreTrainedConfig):
        if id(config) not in made:
            made[id(config)] = copy.deepcopy(config)
            made[id(config)]._attn_implementation = ATTENTION
        twin.config = made[id(config)]
    _fix_rope(twin)
    _fuse_norm(twin)
    return twin


def _fuse_norm(module: Any) -> None:
    """Llama's norm is written as eight operations. For one token on a GPU, they take as long as a large layer."""
    if type(module).__name__.endswith("RMSNorm") and hasattr(module, "variance_epsilon") and module.weight.is_cuda:
        gain = module.weight
        module.forward = partial(F.rms_norm, normalized_shape=gain.shape, weight=gain, eps=module.variance_epsilon)


def _fix_rope(module: nn.Module) -> None:
    """A rope that goes by the length of the text is held at what it is for a short one: see `fixed_rope_length`."""
    if (kinds := vars(module).get("rope_type")) is None:
        return
    module.rope_type = "default" if isinstance(kinds, str) else dict.fromkeys(kinds, "default")  # type: ignore[assignment]
    for prefix, kind in ({"": kinds} if isinstance(kinds, str) else {f"{k}_": v for k, v in kinds.items()}).items():
        if kind in ("dynamic", "longrope"):
            setattr(module, f"{prefix}inv_freq", getattr(module, f"{prefix}original_inv_freq"))
