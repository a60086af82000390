"""Run one block over all the calibration batches, a stage at a time, while its layers are being replaced."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial

from torch import Tensor, nn

from qworkbench.models.hooks import input_of, standing_in
from qworkbench.models.shell import Call
from qworkbench.models.structure import Branch, Layer, Stage


class Replay:
    """Each stage's input comes from running the block up to it. Done naively, that would run the attention
    four times. So once a branch is final its output is kept, and later runs are handed that.

    `streams[i]` is batch i's residual stream so far: the block's input, plus the branches that are final.
    """

    def __init__(self, block: nn.Module, calls: Sequence[Call], streams: Sequence[Tensor]) -> None:
        self.block = block
        self.streams = list(streams)
        self._calls = calls
        self._entering = streams
        self._final: dict[Branch, list[Tensor]] = {}
        self._kept_inputs: list[Tensor] = []

    def inputs(self, stage: Stage, layer: Layer) -> Iterator[Tensor]:
        """What one of the stage's layers multiplies, for each batch. Call `settle` once they are all final."""
        self._kept_inputs = []
        reader = self.block.get_submodule(layer.projection)
        for batch in range(len(self._calls)):
            X = input_of(reader, partial(self.run, batch))
            if stage.ends:
                self._kept_inputs.append(X)
            yield X

    def settle(self, stage: Stage) -> None:
        if not stage.ends:
            return
        layer = self.block.get_submodule(stage.layers[0].projection)
        outputs = self._kept_inputs
        for batch, stream in enumerate(self.streams):
            # In place, to free each wide input as we go. Those have been through the layer's hooks already.
            outputs[batch] = layer.forward(outputs[batch])
            if stage.writes_stream:
                self.streams[batch] = stream + outputs[batch].view_as(stream)
        self._final[stage.ends], self._kept_inputs = outputs, []

    def run(self, batch: int) -> Tensor:
        with ExitStack() as stack:
            for branch, outputs in self._final.items():
                extra = branch.extra_outputs
                output = outputs[batch].clone()  # some families add to it in place
                answer = output if extra is None else (output, *[None] * extra)
                module = self.block.get_submodule(branch.name)
                stack.enter_context(standing_in(module, lambda *args, answer=answer, **kwargs: answer))
            return self._calls[batch](self.block, self._entering[batch])
