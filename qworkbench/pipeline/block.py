"""Quantize one block.

Transform it; see what the original gives; solve its linear groups in turn; tune them together; solve any experts;
then move the hidden states on and pack its layers. A recipe leaves out the parts that it has no use for.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from qworkbench.grids import QuantizedWeight, Scheme
from qworkbench.hardware.process_group import process_group
from qworkbench.layers.packed_linear import PackedLinear
from qworkbench.layers.simulation import preparation_of, prepare_input
from qworkbench.methods.common.block_edit import BlockEdit, set_parameter
from qworkbench.methods.common.hessian import HessianSum
from qworkbench.methods.common.problem import LayerSolver, Rounded, Statistics
from qworkbench.methods.guided import Guidance
from qworkbench.models.hooks import rows
from qworkbench.models.linear import bias_of, set_weight, weight_of
from qworkbench.models.structure.bases import Bases
from qworkbench.models.structure.blocks import Block, Layer, LinearGroup, Structure
from qworkbench.models.structure.folds import Fold
from qworkbench.pipeline import experts as routed
from qworkbench.pipeline.activation_store import ActivationStore
from qworkbench.pipeline.fake_quant import round_inputs, round_keys_and_values
from qworkbench.pipeline.hidden_states import HiddenStates
from qworkbench.pipeline.replay import Replay
from qworkbench.pipeline.targets import CrossTerm, original_run
from qworkbench.pipeline.transforms import Transforms
from qworkbench.pipeline.tuning import Example, Tuner
from qworkbench.recipe import Recipe


@dataclass
class Tools:
    """What the work on every block shares."""

    model: PreTrainedModel
    structure: Structure
    recipe: Recipe
    schemes: Mapping[str, Scheme]
    solver: LayerSolver
    transforms: Transforms | None
    bases: Bases
    stored_dtype: torch.dtype
    guidance: Guidance | None = None

    def take_notices(self) -> list[str]:
        notices, self.solver.notices = self.solver.notices, []
        if self.transforms:
            notices, self.transforms.notices = [*self.transforms.notices, *notices], []
        return notices

    def state(self, block: Block) -> dict[str, Any]:
        """All that work on this block changes in the tools."""
        inputs, outputs = (
            {name: basis for name, basis in side.items() if name.startswith(f"{block.path}.")}
            for side in (self.bases.inputs, self.bases.outputs)
        )
        return {"inputs": inputs, "outputs": outputs, "transforms": self.transforms and self.transforms.state()}

    def restore(self, block: Block, state: Mapping[str, Any]) -> None:
        for side in ("inputs", "outputs"):
            others = {name: b for name, b in getattr(self.bases, side).items() if not name.startswith(f"{block.path}.")}
            setattr(self.bases, side, others | state[side])
        if self.transforms:
            self.transforms.restore(state["transforms"])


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


class BlockQuantizer:
    """`module` is the block as it stands in `tools.model`. The hidden states change only once all else has worked."""

    def __init__(
        self, tools: Tools, index: int, module: nn.Module, states: HiddenStates, tick: Callable[[float], None]
    ) -> None:
        self._tools, self._index, self._module, self._states = tools, index, module, states
        self._recipe, self._block, self._calls = tools.recipe, tools.structure.blocks[index], states.calls(index)
        self._tuning_passes = tuning.steps / 2 if (tuning := self._recipe.stack.tuning) else 0
        passes = len(self._block.linear_groups) + len(self._block.routed) + 2 + (bool(self._recipe.stack.scaling))
        self._pace = Pace(tick, passes + self._tuning_passes)
        self._solved: dict[Layer, Rounded] = {}
        self._wanted = states.original.another()  # what the original makes of its own stream
        self._references: dict[LinearGroup, ActivationStore] = {}
        self._start_replay()

    def run(self) -> None:
        tools, recipe, block, module = self._tools, self._recipe, self._block, self._module
        if tools.transforms:
            tools.transforms.apply(self._index, module, self._run_all)
        self._run_original()
        if recipe.kv_cache:
            round_keys_and_values(tools.model, tools.structure, self._index, recipe.kv_cache, self._run_all)
        unrounded = BlockEdit(block, module) if recipe.stack.tuning else None

        for group in block.linear_groups:
            self._solve_linear_group(group)
        if not recipe.sees_own_block:
            self._install(self._solved)
            self._start_replay()
        if unrounded and self._solved:
            self._tune(unrounded)
            self._start_replay()
        self._solve_experts()

        if tools.transforms:
            packed = {f"{layer.projection}.weight" for layer in self._solved}
            make_storable(module, tools.stored_dtype, lambda name: name not in packed)
        leaving = self._states.ours.another()
        for batch in self._batches():
            leaving[batch] = self._replay.run(batch) if recipe.sees_earlier_blocks else self._wanted[batch]
        self._pack()
        self._states.ours, self._states.original = leaving, self._wanted

    def _batches(self) -> Iterator[int]:
        return self._pace.through(len(self._calls))

    def _start_replay(self) -> None:
        self._replay = Replay(self._module, self._calls, self._states.ours)

    def _run_all(self) -> None:
        for batch in self._batches():
            self._replay.run(batch)

    def _run_original(self) -> None:
        """No layer of this block is rounded yet, so it still computes what the original does."""
        for batch in self._pace.through(len(self._states.original)):
            seen, output = original_run(self._block, self._module, self._calls[batch], self._states.original[batch])
            for group, reference in seen.items() if self._recipe.stack.solver.corrects else ():
                if reference is output:
                    self._references[group] = self._wanted
                else:
                    self._references.setdefault(group, self._wanted.another())[batch] = reference
            self._wanted[batch] = output

    def _chosen(self, group: LinearGroup) -> dict[Layer, nn.Module]:
        rounds = self._recipe.stack.solver.rounds
        layers = [layer for layer in group.layers if rounds and layer.name in self._tools.schemes]
        return {layer: self._module.get_submodule(layer.projection) for layer in layers}

    def _solve_linear_group(self, group: LinearGroup) -> None:
        chosen = self._chosen(group)
        reader = next(iter(chosen), group.layers[0])

        def inputs() -> Iterator[Tensor]:
            return (X for _, X in zip(self._batches(), self._replay.inputs(group, reader), strict=True))

        self._pace.at(0)
        round_inputs(chosen, self._recipe, inputs)
        statistics = None
        if chosen and self._tools.solver.stack.needs_hessian:
            statistics = self._gather(group, [*chosen], map(rows, inputs()))
        elif group.branch:  # the replay needs such a linear group's inputs to settle it
            deque(inputs(), maxlen=0)
        self._references.pop(group, None)

        solved = self._solve(chosen, statistics)
        if self._recipe.sees_own_block:
            self._install(solved)
        self._replay.settle(group, last=group is self._block.linear_groups[-1] and not self._block.routed)

    def _gather(self, group: LinearGroup, chosen: list[Layer], inputs: Iterable[Tensor]) -> Statistics:
        device, guidance = self._tools.model.device, self._tools.guidance
        hessian = HessianSum(chosen[0].inputs, device)
        bias = bias_of(self._module.get_submodule(chosen[0].projection))
        cross_term = CrossTerm(group, bias, device) if self._recipe.stack.solver.corrects else None
        weights = guidance.token_weights(chosen) if guidance else None
        seen = 0
        for batch, X in enumerate(inputs):
            roots = None if weights is None else weights[seen : seen + len(X), None].sqrt()
            seen += len(X)
            weighted = X if roots is None else X * roots
            hessian.add(weighted)
            if cross_term:
                start = rows(self._replay.stream(batch)) if group.writes_stream else X
                cross_term.add(weighted, rows(self._references[group][batch]) - start, roots)
        if cross_term:
            cross_term.all_reduce()
        curvatures = guidance.curvatures(chosen, self._tools.bases) if guidance else {}
        return Statistics(process_group().sum(hessian.total()), cross_term.total if cross_term else None, curvatures)

    def _solve_experts(self) -> None:
        solver, guidance, starved = self._tools.solver, self._tools.guidance, dict[str, int]()
        for wave in self._block.routed:
            groups = [LinearGroup(tuple(chosen)) for group in wave if (chosen := self._chosen(group))]
            for group in groups:
                round_inputs(self._chosen(group), self._recipe, lambda: iter(()))
            for group, H, tokens in routed.hessians(groups, self._module, self._run_all, solver.stack.needs_hessian):
                self._pace.at(0)
                curvatures = guidance.curvatures(group.layers, self._tools.bases) if guidance and H is not None else {}
                self._install(self._solve(self._chosen(group), None if H is None else Statistics(H, None, curvatures)))
                if H is None and solver.stack.needs_hessian:
                    starved[group.layers[0].projection.rpartition(".")[0]] = tokens
        if starved:
            solver.notices.append(routed.starved_notice(self._block.path, starved))

    def _solve(self, chosen: Mapping[Layer, nn.Module], statistics: Statistics | None) -> dict[Layer, Rounded]:
        weights = {layer: weight_of(module).float() for layer, module in chosen.items()}
        clippable = {layer: self._clippable(layer) for layer in chosen}
        solved = self._tools.solver.solve(weights, self._tools.schemes, statistics, clippable)
        self._solved |= solved
        return solved

    def _install(self, solved: Mapping[Layer, Rounded]) -> None:
        """In float until the block is done, which saves unpacking them for every batch."""
        for layer, weight in solved.items():
            set_weight(self._module.get_submodule(layer.projection), weight.dequantize())

    def _folds(self) -> list[Fold]:
        return self._tools.transforms.folds if self._tools.transforms else []

    def _clippable(self, layer: Layer) -> Tensor:
        """The rows that AWQ may clip: all but queries and keys, whose errors the softmax magnifies."""
        later = layer not in self._block.linear_groups[0].layers
        allowed = torch.full((layer.outputs,), later, device=self._tools.model.device)
        for fold in self._folds():
            if fold.is_value and fold.producer == layer.projection:
                allowed[fold.rows] = True
        return allowed

    def _tune(self, unrounded: BlockEdit) -> None:
        tools, start = self._tools, self._packable()
        examples = [Example(*parts) for parts in zip(self._calls, self._states.ours, self._wanted, strict=True)]
        folds = [fold for fold in self._folds() if fold.linear_group in self._block.linear_groups]
        assert self._recipe.stack.tuning
        tuner = Tuner(self._recipe.stack.tuning, unrounded, start, folds, tools.solver.fit_of)
        edit, tuned = tuner.tune(examples, lambda done: self._pace.at(done * self._tuning_passes))
        if tuned is start:
            tools.solver.notices.append(f"Tuning did not improve {self._block.path}, so it was left as it was solved.")
        edit.install(tools.bases)
        self._solved = dict(tuned)
        self._install(tuned)

    def _packable(self) -> dict[Layer, QuantizedWeight]:
        return {layer: weight for layer, weight in self._solved.items() if isinstance(weight, QuantizedWeight)}

    def _pack(self) -> None:
        for layer, weight in self._packable().items():
            old = self._module.get_submodule(layer.projection)
            packed = PackedLinear(weight, bias_of(old), layer.conv1d)
            prepare_input(packed, preparation_of(old))
            self._module.set_submodule(layer.projection, packed)


def make_storable(module: nn.Module, dtype: torch.dtype, wanted: Callable[[str], bool]) -> None:
    """Round the float tensors that transforms changed to what a checkpoint will hold: we measure what we save."""
    for name, parameter in list(module.named_parameters()):
        if wanted(name) and not torch.equal(stored := parameter.to(dtype).to(parameter), parameter):
            set_parameter(module, name, stored)
