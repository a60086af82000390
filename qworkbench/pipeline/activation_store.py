"""Where activations wait between passes over the calibration: on the device, on the host, or on disk."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import IO

import torch
from torch import Tensor

from qworkbench.hardware.memory_maps import explaining_scratch, raw, scratch_file


class ActivationStore:
    """One tensor for each batch, all in one allocation or file. `tokens` says how many rows each batch has.

    The system takes a large allocation back whole. Many small ones, made among short-lived tensors, leave
    holes that it cannot. With a `dtype`, tensors are held in that, and handed back in their own.
    """

    def __init__(self, tokens: Sequence[int], dtype: torch.dtype | None = None, home: str = "device") -> None:
        self._tokens, self._dtype, self._home = list(tokens), dtype, home
        self._starts = [0, *accumulate(tokens)]
        self._memory: Tensor | None = None
        self._file: IO[bytes] | None = None
        self._given: dict[int, tuple[torch.Size, torch.dtype, torch.device]] = {}

    def another(self) -> "ActivationStore":
        """An empty store for the same batches."""
        return ActivationStore(self._tokens, self._dtype, self._home)

    def __setitem__(self, batch: int, tensor: Tensor) -> None:
        """Copies the tensor in, over whatever the batch had."""
        width, dtype = tensor.shape[-1], self._dtype or tensor.dtype
        if self._home == "disk":
            with explaining_scratch():
                self._at(batch, width * dtype.itemsize).write(raw(tensor.to(dtype)))
                self._at(batch, 0).flush()
        else:
            if self._memory is None:
                device = tensor.device if self._home == "device" else "cpu"
                self._memory = torch.empty(self._starts[-1], width, dtype=dtype, device=device)
            self._memory[self._starts[batch] : self._starts[batch + 1]].view(tensor.shape).copy_(tensor)
        self._given[batch] = tensor.shape, tensor.dtype, tensor.device

    def __getitem__(self, batch: int) -> Tensor:
        _, dtype, device = self._given[batch]
        held = self.held(batch)
        if device.type == "cuda" and held.is_cpu:  # from pinned memory, it goes while the GPU works on the last batch
            return held.pin_memory().to(device, non_blocking=True).to(dtype)
        return held.to(device).to(dtype)

    def held(self, batch: int) -> Tensor:
        """As it waits: in the store's dtype, and perhaps not on its own device."""
        shape, dtype, _ = self._given[batch]
        if self._memory is not None:
            return self._memory[self._starts[batch] : self._starts[batch + 1]].view(shape)
        tensor = torch.empty(math.prod(shape), dtype=self._dtype or dtype, device="cpu")
        self._at(batch, shape[-1] * tensor.element_size()).readinto(raw(tensor))  # type: ignore[attr-defined]
        return tensor.view(shape)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[batch] for batch in range(len(self)))

    def __len__(self) -> int:
        return len(self._tokens)

    def __del__(self) -> None:
        if self._file:
            self._file.close()

    def _at(self, batch: int, row_bytes: int) -> IO[bytes]:
        self._file = self._file or scratch_file()
        self._file.seek(self._starts[batch] * row_bytes)
        return self._file
