"""A variant made in a study shares the original's float32 head, which may be most of what a token reads on a CPU.

That head was widened from a checkpoint's 16 bits, so the fused step reads a 16-bit copy of it, and loses nothing.
"""

from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from qworkbench.kernels.tiles import EXPANDED_AT_ONCE
from qworkbench.layers.packed_linear import PackedLinear

# By a head's address and checksum, so that all the variants of a study share one.
_copies: WeakValueDictionary[tuple[int, int | None], Tensor] = WeakValueDictionary()


def half_head(model: PreTrainedModel, dtypes: list[torch.dtype]) -> Tensor | None:
    """A packed model's float32 head in the first of these dtypes that changes none of its weights."""
    if (W := _wide_head(model)) is None:
        return None
    key, parts = (W.data_ptr(), head_checksum(model)), W.split(max(1, EXPANDED_AT_ONCE // W.shape[1]))
    if (kept := _copies.get(key)) is not None:
        return kept
    for dtype in dtypes:
        if all(torch.equal(part.to(dtype).float(), part) for part in parts):
            return _copies.setdefault(key, W.to(dtype))
    return None


def head_checksum(model: PreTrainedModel) -> int | None:
    """Of the head that `half_head` would copy. It takes about as long as one token."""
    return (
        None
        if (W := _wide_head(model)) is None
        else hash(W.view(torch.int32).sum(1, dtype=torch.int32).numpy().tobytes())
    )


def _wide_head(model: PreTrainedModel) -> Tensor | None:
    head = model.get_output_embeddings()
    wide = type(head) is nn.Linear and head.weight.is_cpu and head.weight.dtype == torch.float32
    packed = wide and head.weight.is_contiguous() and any(isinstance(each, PackedLinear) for each in model.modules())
    return head.weight.detach() if packed else None
