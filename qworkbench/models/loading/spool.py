"""Hold tensors that had to be made while a model was read, and so are no views of its files."""

from torch import Tensor

from qworkbench.hardware.memory_maps import release_pages, spilled

SPILLED_AT_ONCE = 2**26  # bytes; more for a large model, since each file stays open


class Spool:
    """If the model is `streamed`, what is added moves on to scratch files, several tensors to a file."""

    def __init__(self, streamed: bool) -> None:
        self._streamed, self._spilled = streamed, 0
        self._waiting: list[Tensor] = []

    def add(self, tensor: Tensor) -> Tensor:
        """The tensor stays the same object wherever its data goes, so it must not be a view of another."""
        release_pages()
        if self._streamed:
            self._waiting.append(tensor)
        if (held := sum(each.nbytes for each in self._waiting)) > max(SPILLED_AT_ONCE, self._spilled // 64):
            for each, mapped in zip(self._waiting, spilled(self._waiting), strict=True):
                each.data = mapped
            self._waiting, self._spilled = [], self._spilled + held
        return tensor
