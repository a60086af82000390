"""Walk through the model one block at a time, and quantize each on what the blocks before it now produce.

For each block: transform it; see what the original gives; solve its stages in turn; tune them together;
then pack its layers and move the streams on. A recipe leaves out the parts that it has no use for.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from qworkbench.models.bases import Bases
from qworkbench.models.hooks import rows
from qworkbench.models.linear import bias_of, set_weight, weight_of
from qworkbench.models.loaded import LoadedModel, shared_copy
from qworkbench.models.shell import Call, Shell, batches
from qworkbench.models.structure import Block, Layer, Stage, Structure
from qworkbench.pipeline.edit import BlockEdit, set_parameter
from qworkbench.pipeline.ends import head_factor, planned_ends, quantize_ends
from qworkbench.pipeline.guidance import Guidance
from qworkbench.pipeline.replay import Replay
from qworkbench.pipeline.simulate import round_inputs, round_keys_and_values
from qworkbench.pipeline.solve import Rounded, Solver, Statistics
from qworkbench.pipeline.store import Store, holding_dtype
from qworkbench.pipeline.targets import MissSum, original_run
from qworkbench.pipeline.transforms import Transforms
from qworkbench.pipeline.tune import Example, Tuner
from qworkbench.progress import OnProgress, Progress
from qworkbench.quant.grid import QuantizedWeight
from qworkbench.quant.hessian import HessianSum
from qworkbench.quant.own import OwnSolver
from qworkbench.results.calibration import Calibration
from qworkbench.results.plan import Plan
from qworkbench.runtime.ends import is_tied
from qworkbench.runtime.own_text import write_windows
from qworkbench.runtime.packed_linear import PackedLinear
from qworkbench.runtime.simulation import preparation_of, prepare_input, route_attention

Solved = dict[Layer, Rounded]
References = dict[Stage, Store]


class Pace:
    """Tells `tick` how far the block has come, counting each pass over the batches as an equal share."""

    def __init__(self, tick: Callable[[float], None], passes: float) -> None:
        self._tick, self._passes, self._done = tick, passes, 0.0

    def through(self, count: int) -> Iterator[int]:
        for index in range(count):
            self.at(index / count)
            yield index
        self._done += 1

    def at(self, passes: float) -> None:
        self._tick(min((self._done + passes) / self._passes, 0.99))


class Walk:
    """`loaded.model` starts as a copy of the original, and gains packed layers block by block.

    Between blocks only the residual streams are kept, one tensor for each calibration batch: the
    quantized model's, and for methods that aim at the original, the original's too.
    Some methods take gradients, so the walk leaves any inference mode that its caller is in.
    """

    @torch.inference_mode(False)
    @torch.no_grad()
    def __init__(
        self,
        original: LoadedModel,
        structure: Structure,
        plan: Plan,
        calibration: Calibration | None,
        own: OwnSolver | None = None,
    ) -> None:
        recipe = self._recipe = plan.recipe
        self._model = shared_copy(original.model, for_gradients="tuning" in recipe._stack)
        self._structure = structure
        self._original = original
        self._calibration = calibration
        self._guidance: Guidance | None = None
        self._schemes = {name: scheme for name, scheme in plan.layers.items() if name in structure.layers}
        self._ends = planned_ends(recipe, original.model)
        self._stored_dtype = original.stored_dtype
        self._solver = Solver(recipe, original.stored_dtype, own)
        self._corrected = recipe._corrects
        self._rounds = recipe._stack["solver"] != "float"
        if recipe.kv_cache or recipe.online_rotations:
            route_attention(self._model)
        self._transforms = None
        if recipe._transforms:
            self._transforms = Transforms(self._model, structure, recipe, plan.layers, original.stored_dtype)
            self._make_storable(self._model)
        self.loaded = replace(
            original,
            model=self._model,
            location=None,
            load_seconds=None,
            bases=self._transforms.bases if self._transforms else Bases(),
        )
        self._calls: list[list[Call]] = []  # by batch, then by block
        self._streams = self._original_streams = Store([])

    @property
    def notices(self) -> list[str]:
        return [*(self._transforms.notices if self._transforms else ()), *self._solver.notices]

    @torch.inference_mode(False)
    @torch.no_grad()
    def prepare(self, report: OnProgress) -> None:
        """Call this once, before the first block. `report` may raise to stop the work."""
        if self._calibration is None:
            self._quantize_ends([], report)
            return
        recipe, windows = self._recipe, list(self._calibration.windows)
        if wanted := recipe.own_tokens:

            def tick(tokens: int) -> None:
                report(Progress("Writing text", min(tokens, wanted), wanted, "tokens"))

            windows += write_windows(self._original, windows, wanted, recipe.seed or 0, tick)
        all_ids = batches(windows, self._model.device)
        if recipe._stack["solver"] == "guided":
            total = sum(map(len, windows))
            self._guidance = Guidance(self._original.model, self._structure, self._schemes, total, recipe.seed or 0)
            for done, window in enumerate(window for ids in all_ids for window in ids):
                report(Progress("Tracing errors", done, len(windows), "samples"))
                self._guidance.add(window)
        self._enter(all_ids, report)

    @torch.inference_mode(False)
    @torch.no_grad()
    def quantize_block(self, index: int, tick: Callable[[float], None]) -> None:
        """`tick` is told the fraction of the block that is done, and may raise to stop the work."""
        block = self._structure.blocks[index]
        module = self._model.get_submodule(block.path)
        calls = [of_batch[index] for of_batch in self._calls]
        tuning_passes = (self._recipe.steps or 0) / 2
        pace = Pace(tick, len(block.stages) + 2 + ("scaling" in self._recipe._stack) + tuning_passes)

        if self._transforms:
            self._transforms.apply(
                index, module, lambda: ((calls[b], self._streams[b]) for b in pace.through(len(calls)))
            )
        references = self._run_original(block, module, calls, pace)
        if self._recipe.kv_cache:

            def run_batches() -> None:
                for batch, call in enumerate(calls):
                    pace.at(0)
                    call(module, self._streams[batch])

            head_size = self._structure.head_size
            round_keys_and_values(self._model, index, block, self._recipe.kv_cache, head_size, run_batches)
        unrounded = BlockEdit(block, module) if self._recipe.steps else None

        solved: Solved = {}
        replay = Replay(module, calls, self._streams)
        for stage in block.stages:
            solved |= self._solve_stage(block, stage, replay, references, pace)
        if not self._recipe._sees_own_block:
            for layer, weight in solved.items():
                set_weight(module.get_submodule(layer.projection), weight.dequantize())
            replay = Replay(module, calls, self._streams)
        if unrounded and solved:
            solved = self._tune(unrounded, solved, calls, lambda done: pace.at(done * tuning_passes))
            replay = Replay(module, calls, self._streams)

        if self._transforms:
            self._make_storable(module, solved)
        for batch in pace.through(len(calls)):
            self._streams[batch] = (
                replay.run(batch) if self._recipe._sees_earlier_blocks else self._original_streams[batch]
            )
        for layer, weight in _packable(solved).items():
            old = module.get_submodule(layer.projection)
            packed = PackedLinear(weight, bias_of(old), layer.conv1d)
            prepare_input(packed, preparation_of(old))
            module.set_submodule(layer.projection, packed)

    def _quantize_ends(self, all_ids: list[Tensor], report: OnProgress) -> None:
        if not self._ends:
            return

        def tick(fraction: float) -> None:
            report(Progress("Quantizing the vocabulary", 100 * fraction, 100, "%"))

        tick(0)
        shell, basis, factored = Shell(self._original.model), (self.loaded.bases or Bases()).stream, None
        if all_ids and (self._recipe.head_bits or is_tied(self._model)):
            streams = (basis.apply(shell.final_stream(ids).float()).to(self._model.dtype) for ids in all_ids)
            factored = head_factor(self._model, streams)
        quantize_ends(self._model, self._ends, factored, self._stored_dtype, tick)

    def _enter(self, all_ids: list[Tensor], report: OnProgress) -> None:
        unrounded = Shell(self._model)
        self._quantize_ends(all_ids, report)
        shell = Shell(self._model)
        self._streams = Store([ids.numel() for ids in all_ids], holding_dtype(self._model.dtype, self._stored_dtype))
        if self._corrected or self._recipe.steps or not self._recipe._sees_earlier_blocks:
            self._original_streams = self._streams.another()
        for batch, ids in enumerate(all_ids):
            self._streams[batch], calls = shell.enter(ids)
            self._calls.append(calls)
            if self._original_streams:
                self._original_streams[batch] = unrounded.enter(ids)[0] if self._ends else self._streams[batch]

    def _run_original(self, block: Block, module: nn.Module, calls: list[Call], pace: Pace) -> References:
        """No layer of this block is rounded yet, so `module` still computes what the original does."""
        references: References = {}
        streams = self._original_streams
        for batch in pace.through(len(streams)):
            seen, output = original_run(block, module, calls[batch], streams[batch])
            for stage, reference in seen.items() if self._corrected else ():
                if reference is output:
                    references[stage] = streams
                else:
                    references.setdefault(stage, streams.another())[batch] = reference
            streams[batch] = output
        return references

    def _solve_stage(self, block: Block, stage: Stage, replay: Replay, references: References, pace: Pace) -> Solved:
        chosen = [layer for layer in stage.layers if layer.name in self._schemes and self._rounds]
        modules = {layer: replay.block.get_submodule(layer.projection) for layer in chosen}
        reader = (chosen or stage.layers)[0]

        def inputs() -> Iterator[Tensor]:
            pairs = zip(pace.through(replay.batches), replay.inputs(stage, reader), strict=True)
            return (X for _, X in pairs)

        pace.at(0)
        round_inputs(modules, self._recipe, inputs)
        statistics = None
        if chosen and self._solver.needs_hessian:
            statistics = self._gather(stage, chosen, map(rows, inputs()), replay, references)
        elif stage.ends:  # the replay needs such a stage's inputs to settle it
            deque(inputs(), maxlen=0)
        references.pop(stage, None)

        weights = {layer: weight_of(module).float() for layer, module in modules.items()}
        solved = self._solver.solve(
            weights, self._schemes, statistics, {la: self._clippable(block, la) for la in chosen}
        )
        # Held in float until the block is done, which saves unpacking them for every batch.
        for layer, weight in solved.items() if self._recipe._sees_own_block else ():
            set_weight(modules[layer], weight.dequantize())
        replay.settle(stage, last=stage is block.stages[-1])
        return solved

    def _gather(
        self, stage: Stage, chosen: list[Layer], inputs: Iterable[Tensor], replay: Replay, references: References
    ) -> Statistics:
        device, bias = self._model.device, bias_of(replay.block.get_submodule(chosen[0].projection))
        hessian = HessianSum(chosen[0].inputs, device)
        miss = MissSum(stage, bias, device) if self._corrected else None
        weights = self._guidance.token_weights(chosen) if self._guidance else None
        seen = 0
        for batch, X in enumerate(inputs):
            roots = None if weights is None else weights[seen : seen + len(X), None].sqrt()
            seen += len(X)
            weighted = X if roots is None else X * roots
            hessian.add(weighted)
            if miss:
                gap = rows(references[stage][batch]) - (rows(replay.stream(batch)) if stage.writes_stream else X)
                miss.add(weighted, gap, roots)
        curvatures = self._guidance.curvatures(chosen, self.loaded.bases or Bases()) if self._guidance else {}
        return Statistics(hessian.total(), miss, curvatures)

    def _clippable(self, block: Block, layer: Layer) -> Tensor:
        """The rows that AWQ may clip: all but queries and keys, whose errors the softmax magnifies."""
        allowed = torch.full((layer.outputs,), layer not in block.stages[0].layers, device=self._model.device)
        for fold in self._transforms.folds if self._transforms else ():
            if fold.is_value and fold.producer == layer.projection:
                allowed[fold.rows] = True
        return allowed

    def _tune(self, unrounded: BlockEdit, start: Solved, calls: list[Call], tick: Callable[[float], None]) -> Solved:
        examples = [Example(*parts) for parts in zip(calls, self._streams, self._original_streams, strict=True)]
        folds = self._transforms.folds if self._transforms else []
        packable = _packable(start)
        edit, tuned = Tuner(self._recipe, unrounded, packable, folds).tune(examples, tick)
        if tuned is packable:
            self._solver.notices.append(f"Tuning did not improve {edit.block.path}, so it was left as it was solved.")
        edit.install(self.loaded.bases or Bases())
        for layer, weight in tuned.items():
            set_weight(edit.module.get_submodule(layer.projection), weight.dequantize())
        return dict(tuned)

    def _make_storable(self, module: nn.Module, packed: Iterable[Layer] = ()) -> None:
        """Round the float tensors that transforms changed to what a checkpoint will hold: we measure what we save."""
        skipped = {f"{layer.projection}.weight" for layer in packed}
        for name, parameter in list(module.named_parameters()):
            if name not in skipped and not torch.equal(
                stored := parameter.to(self._stored_dtype).to(parameter), parameter
            ):
                set_parameter(module, name, stored)


def _packable(solved: Solved) -> dict[Layer, QuantizedWeight]:
    return {layer: weight for layer, weight in solved.items() if isinstance(weight, QuantizedWeight)}
