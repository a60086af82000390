"""Walk through the model one block at a time, and quantize each on what the blocks before it now produce."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from qworkbench.errors import NumericalError
from qworkbench.models.hooks import rows
from qworkbench.models.linear import bias_of, float_layer, weight_of
from qworkbench.models.loaded import LoadedModel, shared_copy
from qworkbench.models.shell import Call, Shell, batches
from qworkbench.models.structure import Block, Layer, Stage, Structure
from qworkbench.pipeline.replay import Replay
from qworkbench.pipeline.solve import Solver, Statistics
from qworkbench.pipeline.targets import MissSum, original_run
from qworkbench.quant.grid import QuantizedWeight
from qworkbench.quant.hessian import HessianSum
from qworkbench.results.calibration import Calibration
from qworkbench.results.plan import Plan
from qworkbench.runtime.packed_linear import PackedLinear

Solved = dict[Layer, QuantizedWeight]


class Walk:
    """`model` starts as a copy of the original, and gains packed layers block by block.

    Between blocks only the residual streams are kept, one tensor for each calibration batch: the
    quantized model's, and for the corrected method the original's too.
    """

    def __init__(
        self, original: LoadedModel, structure: Structure, plan: Plan, calibration: Calibration | None
    ) -> None:
        self.model = shared_copy(original.model)
        self._structure = structure
        self._calibration = calibration
        self._schemes = plan.layers
        self._solver = Solver(plan.recipe, original.stored_dtype)
        self._corrected = plan.recipe.method == "corrected"
        self._calls: list[list[Call]] = []  # by batch, then by block
        self._streams: list[Tensor] = []
        self._original_streams: list[Tensor] = []

    @property
    def notices(self) -> list[str]:
        return self._solver.notices

    @torch.no_grad()
    def quantize_block(self, index: int, tick: Callable[[float], None]) -> None:
        """`tick` is told the fraction of the block that is done, and may raise to stop the work."""
        block = self._structure.blocks[index]
        module = self.model.get_submodule(block.path)
        if self._calibration is None:
            solved: Solved = {}
            for number, stage in enumerate(block.stages):
                tick(number / len(block.stages))
                solved |= self._solve(stage, module, None)
        else:
            if not self._calls:
                self._enter(self._calibration, tick)
            solved = self._calibrate_and_solve(index, block, module, tick)
        for layer, weight in solved.items():
            bias = bias_of(module.get_submodule(layer.projection))
            module.set_submodule(layer.projection, PackedLinear(weight, bias, layer.conv1d))

    def _enter(self, calibration: Calibration, tick: Callable[[float], None]) -> None:
        shell = Shell(self.model)
        for ids in batches(calibration.windows, self.model.device):
            tick(0)
            stream, calls = shell.enter(ids)
            self._streams.append(stream)
            self._calls.append(calls)
        self._original_streams = list(self._streams) if self._corrected else []

    def _calibrate_and_solve(
        self, index: int, block: Block, module: nn.Module, tick: Callable[[float], None]
    ) -> Solved:
        calls = [of_batch[index] for of_batch in self._calls]
        passes = len(block.stages) + 2

        def each_batch(number: int) -> Iterator[int]:
            for batch in range(len(calls)):
                tick((number + batch / len(calls)) / passes)
                yield batch

        # No layer of this block is rounded yet, so `module` still computes what the original does.
        references: list[dict[Stage, Tensor]] = []
        for batch in each_batch(0) if self._corrected else ():
            seen, self._original_streams[batch] = original_run(
                block, module, calls[batch], self._original_streams[batch]
            )
            references.append(seen)

        solved: Solved = {}
        replay = Replay(module, calls, self._streams)
        for number, stage in enumerate(block.stages, 1):
            statistics = self._gather(stage, replay, references, each_batch(number))
            for layer, weight in self._solve(stage, module, statistics).items():
                # Held in float until the block is done, which saves unpacking it for every batch.
                bias = bias_of(module.get_submodule(layer.projection))
                rounded = float_layer(weight.dequantize().to(self.model.dtype), bias, conv1d=False)
                module.set_submodule(layer.projection, rounded)
                solved[layer] = weight
            replay.settle(stage)
        for batch in each_batch(passes - 1):
            replay.streams[batch] = replay.run(batch)
        self._streams = replay.streams
        return solved

    def _gather(
        self, stage: Stage, replay: Replay, references: list[dict[Stage, Tensor]], each_batch: Iterator[int]
    ) -> Statistics:
        first, device = stage.layers[0], self.model.device
        hessian = HessianSum(first.inputs, device)
        bias = bias_of(replay.block.get_submodule(first.projection))
        miss = MissSum(stage, bias, device) if references else None
        for batch, given in zip(each_batch, replay.inputs(stage), strict=True):
            X = rows(given)
            hessian.add(X)
            if miss:
                miss.add(X, references[batch].pop(stage), replay.streams[batch])
        return Statistics(hessian.total(), miss)

    def _solve(self, stage: Stage, module: nn.Module, statistics: Statistics | None) -> Solved:
        weights = {
            layer: weight_of(module.get_submodule(layer.projection)).float()
            for layer in stage.layers
            if layer.name in self._schemes
        }
        for layer, W in weights.items():
            if not W.isfinite().all():
                raise NumericalError(
                    f"The weights of {layer.name} hold NaN or infinite values.",
                    "The original model is damaged: fetch it again.",
                )
        return self._solver.solve(weights, self._schemes, statistics)
