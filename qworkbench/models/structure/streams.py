"""Blocks that pass more than one tensor on. All of it is laid side by side, so that it travels as one stream.

Gemma 3n has four residual streams. There and in Gemma 4, later blocks attend to the keys and values of earlier ones.
Once those are part of the stream, they are stored, resumed and differentiated with it, and nothing else has to know.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

SHARED = "shared_kv_states"  # the argument by which transformers hands a block those keys and values

KeysAndValues = Mapping[str, Sequence[Tensor]]  # by kind of attention; each is (batch, heads, tokens, head size)


def shares_keys(attention: nn.Module) -> bool:
    return bool(getattr(attention, "store_full_length_kv", False))


@dataclass(frozen=True)
class StreamLayout:
    """copies: how many residual streams there are. shared: the kind, heads and head size of each shared attention."""

    copies: int = 1
    shared: tuple[tuple[str, int, int], ...] = ()

    @classmethod
    def of(cls, blocks: Sequence[nn.Module], hidden: Tensor) -> "StreamLayout":
        """`hidden` is what a block returns for one text of two tokens."""
        sharing: list[Any] = [part for block in blocks for part in block.children() if shares_keys(part)]
        shared = tuple((a.layer_type, a.k_proj.out_features // a.head_dim, a.head_dim) for a in sharing)
        return cls(len(hidden) if hidden.dim() == 4 and hidden.shape[1:3] == (1, 2) else 1, shared)

    def join(self, hidden: Tensor, shared: KeysAndValues | None = None) -> Tensor:
        """(batch, tokens, width). Keys and values that no block has made yet are zeros."""
        parts = [*hidden] if self.copies > 1 else [hidden]
        for kind, heads, size in self.shared:
            if shared and kind in shared:
                parts += [states.transpose(1, 2).flatten(2).to(hidden) for states in shared[kind]]
            else:
                parts.append(hidden.new_zeros(*parts[0].shape[:2], 2 * heads * size))
        return torch.cat(parts, -1) if len(parts) > 1 else hidden

    def split(self, stream: Tensor) -> tuple[Tensor, dict[str, Sequence[Tensor]]]:
        if self == StreamLayout():
            return stream, {}
        widths = [2 * heads * size for _, heads, size in self.shared]
        hidden, *others = stream.split([stream.shape[-1] - sum(widths), *widths], -1)
        shared: dict[str, Sequence[Tensor]] = {
            kind: both.unflatten(-1, (2 * heads, size)).transpose(1, 2).chunk(2, 1)
            for (kind, heads, size), both in zip(self.shared, others, strict=True)
        }
        return torch.stack(hidden.chunk(self.copies, -1)) if self.copies > 1 else hidden.contiguous(), shared
