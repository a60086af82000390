"""Where activations wait between passes over the calibration."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor


class Store:
    """One tensor for each batch, all in one allocation. `tokens` says how many rows each batch has.

    The system takes a large allocation back whole. Many small ones, made among short-lived tensors, leave
    holes that it cannot. With a `dtype`, tensors are held in that, and handed back in their own.
    """

    def __init__(self, tokens: Sequence[int], dtype: torch.dtype | None = None) -> None:
        self._tokens = list(tokens)
        self._dtype = dtype
        self._rooms: Sequence[Tensor] = ()
        self._held: dict[int, tuple[Tensor, torch.dtype]] = {}

    def another(self) -> "Store":
        """An empty store for the same batches."""
        return Store(self._tokens, self._dtype)

    def __setitem__(self, batch: int, tensor: Tensor) -> None:
        """Copies the tensor in, over whatever the batch had."""
        if not self._rooms:
            self._rooms = tensor.new_empty(sum(self._tokens), tensor.shape[-1], dtype=self._dtype).split(self._tokens)
        self._held[batch] = self._rooms[batch].view(tensor.shape).copy_(tensor), tensor.dtype

    def __getitem__(self, batch: int) -> Tensor:
        held, dtype = self._held[batch]
        return held.to(dtype)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[batch] for batch in range(len(self)))

    def __len__(self) -> int:
        return len(self._tokens)


def holding_dtype(running: torch.dtype, stored: torch.dtype) -> torch.dtype:
    """A bfloat16 model is made for bfloat16 activations, so it loses little by them when it runs wider for speed.
    float16 is not used so, since it can overflow."""
    return stored if stored == torch.bfloat16 else running
