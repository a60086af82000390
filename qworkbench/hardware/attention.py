"""Keep attention off torch's plain kernel, which holds a score for every pair of tokens.

Of CUDA's fused kernels, only flash attention takes fewer key heads than query heads, and that needs half precision
and capability 8.0. Elsewhere the keys and values are repeated, and the memory-efficient kernel takes them.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode


def fused_attention(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """Run a forward pass within this."""
    has_flash = device.type != "cuda" or (dtype != torch.float32 and torch.cuda.get_device_capability(device) >= (8, 0))
    return nullcontext() if has_flash else _RepeatedHeads()


class _RepeatedHeads(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and kwargs.get("enable_gqa") and len(args) >= 3:
            query, *shared = args[:3]
            repeated = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in shared)
            args, kwargs = (query, *repeated, *args[3:]), kwargs | {"enable_gqa": False}
        return func(*args, **kwargs)
