"""Run one block over all the calibration batches, a linear group at a time, while its layers are being replaced."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial

from torch import Tensor, nn

from qworkbench.models.hooks import input_of, standing_in
from qworkbench.models.structure.blocks import Branch, Layer, LinearGroup
from qworkbench.models.structure.catcher import Call
from qworkbench.pipeline.activation_store import ActivationStore


class Replay:
    """Each linear group's input comes from running the block up to it. Done naively, that would run the
    attention four times. So once a branch is final its output is kept, and later runs are handed that.
    """

    def __init__(self, block: nn.Module, calls: Sequence[Call], entering: ActivationStore) -> None:
        self.block = block
        self.batches = len(calls)
        self._calls = calls
        self._entering = entering
        self._final: dict[Branch, Callable[[int], Tensor]] = {}
        self._written: list[ActivationStore] = []
        self._settled: list[LinearGroup] = []
        self._idle_norms: set[str] = set()
        self._kept_inputs = entering.another()

    def inputs(self, group: LinearGroup, layer: Layer) -> Iterator[Tensor]:
        """What one of the linear group's layers multiplies, for each batch. Call `settle` once they are all final."""
        self._kept_inputs = self._entering.another()
        reader = self.block.get_submodule(layer.projection)
        for batch in range(self.batches):
            X = input_of(reader, partial(self.run, batch))
            if group.branch:
                self._kept_inputs[batch] = X
            yield X

    def stream(self, batch: int) -> Tensor:
        """The residual stream so far: the block's input, plus the branches that are final."""
        entering = self._entering[batch]
        return sum((outputs[batch].view_as(entering) for outputs in self._written), entering)

    def settle(self, group: LinearGroup, *, last: bool) -> None:
        self._settled.append(group)
        if not group.branch:
            return
        if group.writes_stream:
            self._idle_norms |= _norms_of(group.branch, self._settled)
        layer = self.block.get_submodule(group.layers[0].projection)
        inputs, self._kept_inputs = self._kept_inputs, self._entering.another()

        def output(batch: int) -> Tensor:
            return layer.forward(inputs[batch])  # the inputs have been through the layer's hooks already

        if last:  # its output is needed only once, so there is no gain in keeping it
            self._final[group.branch] = output
            return
        outputs = self._entering.another()
        for batch in range(self.batches):
            outputs[batch] = output(batch)
        self._final[group.branch] = lambda batch: outputs[batch].clone()  # some families add to it in place
        if group.writes_stream:
            self._written.append(outputs)

    def run(self, batch: int) -> Tensor:
        with ExitStack() as stack:
            for branch, output in self._final.items():
                extra = branch.extra_outputs
                answer = output(batch) if extra is None else (output(batch), *[None] * extra)
                module = self.block.get_submodule(branch.name)
                stack.enter_context(standing_in(module, lambda *args, answer=answer, **kwargs: answer))
            for norm in self._idle_norms:
                stack.enter_context(standing_in(self.block.get_submodule(norm), lambda x, *args, **kwargs: x))
            return self._calls[batch](self.block, self._entering[batch])


def _norms_of(branch: Branch, groups: Sequence[LinearGroup]) -> set[str]:
    """The norms that feed this branch alone. Once it is final, nothing reads their outputs."""
    return {
        group.norm
        for group in groups
        if group.norm and all(layer.projection.split(".")[0] == branch.name for layer in group.layers)
    }
