"""The calibration between two blocks: its batches, their calls to each block, and their hidden states."""

from collections.abc import Iterator, Sequence
from typing import IO

import torch
from torch import Tensor
from transformers import PreTrainedModel

from qworkbench.hardware.memory_maps import raw
from qworkbench.models.hooks import with_tensors
from qworkbench.models.structure.catcher import BlockInputCatcher, Call, batches, usual_budget
from qworkbench.pipeline.activation_store import ActivationStore


class HiddenStates:
    """`ours` is the residual stream in the quantized model. For methods that aim at it, `original` is the original's.

    A block's work reads these and makes new ones, so it can be begun again if it runs out of memory.
    """

    def __init__(self, windows: Sequence[Sequence[int]], device: torch.device, dtype: torch.dtype, home: str) -> None:
        self._windows, self._device, self._dtype, self._home = windows, device, dtype, home
        self._budget = usual_budget(device)
        self._calls: list[list[Call]] = []  # by batch, then by block
        self.ids = batches(windows, device)
        self.ours = self.original = ActivationStore([])

    def calls(self, block: int) -> list[Call]:
        return [of_batch[block] for of_batch in self._calls]

    def enter(self, model: PreTrainedModel, original: BlockInputCatcher | None) -> None:
        """Take the windows as far as the first block."""
        self.ours, self.original = self._store(), self._store() if original else ActivationStore([])
        for batch, stream in enumerate(self._record_calls(model)):
            self.ours[batch] = stream
            if original:
                self.original[batch] = original.enter(self.ids[batch])[0]

    @property
    def can_shrink(self) -> bool:
        return any(len(ids) > 1 or self._home == "device" for ids in self.ids)

    def shrink(self, model: PreTrainedModel) -> str:
        """Take less of the device's memory, and say how."""
        old_ids, largest = self.ids, max((ids.numel() for ids in self.ids if len(ids) > 1), default=0)
        if largest:
            self._budget, done = largest // 2, f"batches were halved, to {largest // 2:,} tokens or one sample"
        else:
            self._home = "disk" if self._device.type == "cpu" else "host"
            done = f"batches are of one sample, and activations wait on the {self._home}"
        self.ids = batches(self._windows, self._device, self._budget)
        self.ours, self.original = (self._rebatched(store, old_ids) for store in (self.ours, self.original))
        for _ in self._record_calls(model):
            pass
        return done

    def write(self, file: IO[bytes]) -> None:
        """Token after token, so that the file does not depend on the batches."""
        for store in (self.ours, self.original):
            for batch in range(len(store)):
                file.write(raw(store.held(batch)))

    def read(self, file: IO[bytes]) -> None:
        for store in (self.ours, self.original):
            for batch in range(len(store)):
                like = store[batch]
                held = torch.empty(like.shape, dtype=self._dtype, device="cpu")
                if file.readinto(raw(held)) != held.nbytes:  # type: ignore[attr-defined]
                    raise ValueError("its activations are cut short")
                store[batch] = held.to(like)

    def _store(self) -> ActivationStore:
        return ActivationStore([ids.numel() for ids in self.ids], self._dtype, self._home)

    def _record_calls(self, model: PreTrainedModel) -> Iterator[Tensor]:
        catcher, self._calls, held = BlockInputCatcher(model), [], list[Tensor]()
        for ids in self.ids:
            stream, calls = catcher.enter(ids)
            calls, held = _shared(calls, held, self._device if self._home == "device" else torch.device("cpu"))
            self._calls.append(calls)
            yield stream

    def _rebatched(self, old: ActivationStore, old_ids: Sequence[Tensor]) -> ActivationStore:
        if not old:
            return old
        windows, new = (window for batch in range(len(old_ids)) for window in old[batch]), self._store()
        for batch, ids in enumerate(self.ids):
            new[batch] = torch.stack([next(windows) for _ in ids])
        return new


def _shared(calls: list[Call], earlier: list[Tensor], device: torch.device) -> tuple[list[Call], list[Tensor]]:
    """The calls on `device`, and their tensors. A mask or a rope table that an earlier batch had too is held once."""
    held: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> Tensor:
        if id(tensor) not in held:
            new = tensor.to(device)
            held[id(tensor)] = next((old for old in earlier if old.dtype == new.dtype and torch.equal(old, new)), new)
        return held[id(tensor)]

    return [Call(*with_tensors((c.args, dict(c.kwargs), c.layout), keep)) for c in calls], [*held.values()]
