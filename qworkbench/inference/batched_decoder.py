"""Decode on any device: one forward pass gives every sequence its next token, from a static cache."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from qworkbench.inference.cached_forward import TOKENS_PER_PASS, CachedForward
from qworkbench.inference.decoder import Decoder, Feed, Slot, cache_shape, sent

NOTE = "The model's own forward pass on a static cache, because {}."
SMALLEST_CACHE = 256
MOST_SPARE = 4  # a cache that is more than this many times what is needed is made again


class BatchedDecoder(Decoder):
    """cache: (blocks, keys and values, rows, kv heads, capacity, head size).

    The open slots have its first rows. Rows and capacity are powers of two, so that its shape seldom changes.
    Whatever no slot holds is kept finite, since a mask does not hide a NaN.
    """

    path = "batched"
    idle_slots_are_free = False

    def __init__(self, model: PreTrainedModel, reason: str = "") -> None:
        super().__init__(model)
        self.note = NOTE.format(reason)
        self.chunk = 128 if model.device.type == "cpu" else TOKENS_PER_PASS
        self._run = CachedForward(model)
        self._slots: list[Slot] = []
        blocks, kv_heads, head_size = cache_shape(model)
        self.cache = torch.zeros(blocks, 2, 0, kv_heads, 0, head_size, dtype=model.dtype, device=model.device)

    def open(self) -> Slot:
        self._slots.append(slot := Slot())
        return slot

    def close(self, slot: Slot) -> None:
        """The last slot takes its row."""
        row, last = self._slots.index(slot), len(self._slots) - 1
        if row < last < self.cache.shape[2]:
            self.cache[:, :, row] = self.cache[:, :, last]
            self.cache[:, :, last].zero_()
        else:
            self.cache[:, :, row : row + 1].zero_()
        self._slots[row] = self._slots[last]
        self._slots.pop()
        super().close(slot)

    def rewind(self, slot: Slot, length: int) -> None:
        row = self._slots.index(slot)
        self.cache[:, :, row : row + 1, :, length:].zero_()
        super().rewind(slot, length)

    def trim(self) -> None:
        self._fit([len(slot.tokens) for slot in self._slots] or [0])

    def cache_bytes(self, lengths: Sequence[int]) -> int:
        rows, capacity = _size_for(lengths)
        return super().cache_bytes([capacity] * rows)

    def step(self, inputs: Tensor) -> Tensor:
        """The logits (rows, vocabulary). inputs: (2, rows) on the host, a token and its position for each first row."""
        return self.decode(inputs.to(self.cache.device, non_blocking=self.cache.is_cuda))

    def cache_moved(self) -> None:
        """`cache` is a new tensor."""

    def decode(self, inputs: Tensor) -> Tensor:
        """As `step`, with `inputs` on the device."""
        tokens, positions = inputs[:, :, None]
        cache = self.cache[:, :, : len(tokens)]
        places = positions[:, :, None, None].expand(-1, cache.shape[3], 1, cache.shape[5])

        def store(block: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            return cache[block, 0].scatter_(2, places, key), cache[block, 1].scatter_(2, places, value)

        return self._run(tokens, positions, store)

    @torch.inference_mode(False)  # or the cache could not be written to later, outside that mode
    @torch.no_grad()
    def _forward(self, feeds: Sequence[Feed]) -> list[Tensor]:
        new, rows = dict(feeds), {slot: row for row, slot in enumerate(self._slots)}
        self._fit([len(slot.tokens) + len(new.get(slot, "_")) for slot in self._slots])
        found = {}
        if single := [slot for slot in new if len(new[slot]) == 1]:
            # Any other row is given token 0, at a position that it has yet to fill.
            inputs = [(new[slot][0] if slot in single else 0, len(slot.tokens)) for slot in self._slots]
            size = _power_of_two(max(rows[slot] for slot in single) + 1)
            logits = self.step(torch.tensor([*inputs, *[(0, 0)] * size][:size], device="cpu").T.contiguous())
            found = {slot: logits[rows[slot], None] for slot in single}
        return [found[slot] if slot in found else self._read(rows[slot], len(slot.tokens), new[slot]) for slot in new]

    def _read(self, row: int, known: int, tokens: Sequence[int]) -> Tensor:
        def store(start: int, block: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            keys, values = self.cache[block, :, row, None, :, : start + key.shape[2]]
            keys[:, :, start:], values[:, :, start:] = key, value
            return keys, values

        both = sent([list(tokens), range(known, known + len(tokens))], torch.long, self.cache.device)
        for index, (ids, positions) in enumerate(both[:, None].split(TOKENS_PER_PASS, -1)):
            logits = self._run(ids, positions, partial(store, known + index * TOKENS_PER_PASS))
        return logits

    @torch.inference_mode(False)
    def _fit(self, lengths: Sequence[int]) -> None:
        (rows, capacity), old = _size_for(lengths), self.cache
        blocks, _, held_rows, kv_heads, held_capacity, head_size = old.shape
        if rows > held_rows or capacity > held_capacity or held_rows * held_capacity > MOST_SPARE * rows * capacity:
            cache = old.new_zeros(blocks, 2, rows, kv_heads, capacity, head_size)
            cache[:, :, :held_rows, :, :held_capacity] = old[:, :, :rows, :, :capacity]
            self.cache = cache
            self.cache_moved()


def _size_for(lengths: Sequence[int]) -> tuple[int, int]:
    return _power_of_two(len(lengths)), _power_of_two(max(SMALLEST_CACHE, *lengths))


def _power_of_two(least: int) -> int:
    return 2 ** (least - 1).bit_length()
