"""Quantize the model one block at a time, each on what the blocks before it now produce.

`block` does the quantizing. This file is the way from block to block: it brings each to the device, begins it again
if memory runs out, keeps it in the resume state, and sends it back to wherever it waits.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qworkbench.core.errors import SettingError
from qworkbench.core.files import expanded, read_bytes
from qworkbench.core.progress import OnProgress, Progress
from qworkbench.data.calibration_set import Calibration
from qworkbench.formats.common.delta import describe_block, rebuild_block
from qworkbench.hardware.devices import is_out_of_memory, release_memory
from qworkbench.hardware.memory_maps import release_pages
from qworkbench.hardware.precision import full_float32
from qworkbench.hardware.process_group import process_group
from qworkbench.kernels.gpu.graphs import forget_graphs
from qworkbench.layers.embeddings import is_tied
from qworkbench.layers.simulation import route_attention
from qworkbench.methods.common.problem import Statistics
from qworkbench.methods.own import OwnSolver
from qworkbench.models.fingerprint import checksum, exact_digest
from qworkbench.models.images import identity, rows_of
from qworkbench.models.loaded import LoadedModel, shared_copy, working_copy
from qworkbench.models.offload import apply_offload, offload_of, set_offload
from qworkbench.models.structure.bases import Bases
from qworkbench.models.structure.blocks import Block, Structure
from qworkbench.models.structure.catcher import BlockInputCatcher, batches
from qworkbench.pipeline.block import BlockQuantizer, Tools, make_storable
from qworkbench.pipeline.embeddings import head_statistics, quantize_embeddings
from qworkbench.pipeline.hidden_states import HiddenStates
from qworkbench.pipeline.resume import ResumeState
from qworkbench.pipeline.transforms import Transforms
from qworkbench.planning.embeddings import planned_embeddings
from qworkbench.planning.memory import holding_dtype
from qworkbench.planning.plan import Plan
from qworkbench.planning.resolve import solver_of


class SequentialPipeline:
    """`loaded.model` starts as a copy of the original, and gains packed layers block by block.

    With a `work_dir`, each finished block is kept there, and the first `resumed` blocks are read from there.
    In a `cache` that outlives it, the next pipeline finds the Hessian of the head.
    Some methods take gradients, so the pipeline leaves any inference mode that its caller is in.
    """

    @torch.inference_mode(False)
    @torch.no_grad()
    @full_float32()
    def __init__(
        self,
        original: LoadedModel,
        structure: Structure,
        plan: Plan,
        calibration: Calibration | None,
        own: OwnSolver | None = None,
        work_dir: Path | None = None,
        cache: dict[object, Any] | None = None,
    ) -> None:
        recipe, stored = plan.recipe, original.stored_dtype
        model = self._model = shared_copy(original.model, for_gradients=bool(recipe.stack.tuning))
        self._original, self._plan, self._calibration, self._work_dir = original, plan, calibration, work_dir
        self._cache = {} if cache is None else cache
        if recipe.kv_cache or recipe.stack.having("simulations"):
            route_attention(model)
        transforms = Transforms(model, structure, plan, stored) if recipe.transforms else None
        if transforms:
            inside = tuple(f"{block.path}." for block in structure.blocks)
            make_storable(model, stored, lambda name: not name.startswith(inside))
        bases = transforms.bases if transforms else Bases()
        schemes = {name: scheme for name, scheme in plan.layers.items() if name in structure.layers}
        solver = solver_of(recipe, stored, own)
        self._tools = Tools(model, structure, recipe, schemes, solver, transforms, bases, stored)
        self._states = HiddenStates([], model.device, model.dtype, "device")
        self.loaded = replace(original, model=model, location=None, load_seconds=None, bases=bases)
        self.notices = self._tools.take_notices()
        self.resume_state: ResumeState | None = None
        self.resumed = 0

    @torch.inference_mode(False)
    @torch.no_grad()
    @full_float32()
    def prepare(self, report: OnProgress) -> None:
        """Call this once, before the first block. `report` may raise to stop the work."""
        model, recipe = self._model, self._plan.recipe
        if self._work_dir:
            self._open_resume_state(self._work_dir, report)
        windows = self._windows(report)
        dtype = holding_dtype(model.dtype, self._original.stored_dtype)
        states = self._states = HiddenStates(
            process_group().share(windows), model.device, dtype, self._plan.activations
        )
        structure, own_windows = self._tools.structure, [window for ids in states.ids for window in rows_of(ids)]
        names = [name for name in self._tools.schemes if name in structure.layers]
        self._tools.guidance = recipe.stack.solver.guidance(self._original.model, structure, names, own_windows, report)

        unrounded = BlockInputCatcher(model)
        self._quantize_embeddings(batches(windows, model.device), report)
        aims_at_original = recipe.stack.solver.corrects or recipe.stack.tuning or not recipe.sees_earlier_blocks
        states.enter(model, unrounded if aims_at_original else None)
        if self.resume_state and self.resumed:
            self.resume_state.read_hidden_states(self.resumed, states)

    @torch.inference_mode(False)
    @torch.no_grad()
    @full_float32()
    def quantize_block(self, index: int, tick: Callable[[float], None]) -> None:
        """`tick` is told the fraction of the block that is done, and may raise to stop the work."""
        block, tools = self._tools.structure.blocks[index], self._tools
        waiting = self._model.get_submodule(block.path)
        if self.resume_state and index < self.resumed:
            kept = self.resume_state.read(index)
            rebuild_block(self._fetch(block, waiting), kept["block"], self._model.device, self._model.dtype)
            tools.restore(block, kept["tools"])
            self.notices += kept["notices"]
        else:
            self._work_on(index, waiting, tick)
        if tools.guidance:
            tools.guidance.forget(block.all_layers)

        module, offload = self._model.get_submodule(block.path), None if self._plan.blocks_stay else offload_of(waiting)
        set_offload(module, offload)
        apply_offload(module)
        if offload_of(waiting):
            release_pages()
        if offload and offload.streamed and self._model.device.type == "cpu":
            release_memory()
        if index == len(self._tools.structure.blocks) - 1:
            forget_graphs()

    def _work_on(self, index: int, waiting: nn.Module, tick: Callable[[float], None]) -> None:
        block, tools = self._tools.structure.blocks[index], self._tools
        before, notices = tools.state(block), []
        while True:
            try:
                BlockQuantizer(tools, index, self._fetch(block, waiting), self._states, tick).run()
                break
            except (MemoryError, RuntimeError) as error:
                # One of several processes cannot begin again by itself, since the others are midway.
                if not is_out_of_memory(error) or process_group().size > 1 or not self._states.can_shrink:
                    raise
            # Only now, outside the handler, are the failed attempt's tensors free.
            self._model.set_submodule(block.path, waiting)
            tools.restore(block, before)
            tools.take_notices()
            forget_graphs()
            release_memory()
            notices.append(f"The device ran out of memory in {block.path}, so {self._states.shrink(self._model)}.")

        notices = [*notices[-1:], *tools.take_notices()]
        self.notices += notices
        if self.resume_state:
            described = describe_block(self._model.get_submodule(block.path), waiting, self._original.stored_dtype)
            content = {"block": described, "tools": tools.state(block), "notices": notices}
            self.resume_state.write(index, content, self._states)

    def _fetch(self, block: Block, waiting: nn.Module) -> nn.Module:
        module = working_copy(waiting, self._model.device, self._model.dtype)
        self._model.set_submodule(block.path, module)
        return module

    def _open_resume_state(self, root: Path, report: OnProgress) -> None:
        original, recipe = self._original, self._plan.recipe
        files = [path for method in recipe.stack for path in method.files]
        facts: dict[str, Any] = {
            "model": exact_digest(original.model, partial(_percent, report, "Hashing the model")),
            "recipe": recipe.to_dict(),
            "order": list(recipe.overrides),  # later ones win
            "files": [hashlib.sha256(read_bytes(expanded(path))).hexdigest() for path in files],
            "text": self._calibration and self._calibration.hash,
            "template": str(original.tokenizer.chat_template) if recipe.stack.solver.extra_tokens else None,
            "computing": [original.model.device.type, str(original.model.dtype), str(original.stored_dtype)],
        }
        self.resume_state = ResumeState(root, facts, self._tools.bases.stream)
        self.resumed = self.resume_state.finished(len(self._tools.structure.blocks))

    def _windows(self, report: OnProgress) -> list[Sequence[int]]:
        recipe, windows = self._plan.recipe, list(self._calibration.windows if self._calibration else ())
        windows += recipe.stack.solver.extra_windows(self._original, windows, report)
        if 0 < len(windows) < process_group().size:
            raise SettingError(
                f"There are {process_group().size} processes, and only {len(windows)} samples to share out.",
                "Give more samples.",
            )
        return windows

    def _quantize_embeddings(self, all_ids: list[Tensor], report: OnProgress) -> None:
        recipe = self._plan.recipe
        if not (schemes := planned_embeddings(recipe, self._original.model)):
            return
        tick = partial(_percent, report, "Quantizing the vocabulary")
        tick(0)
        statistics = self._head_statistics(all_ids) if all_ids and (recipe.head_bits or is_tied(self._model)) else None
        stored = self._original.stored_dtype
        self.notices += quantize_embeddings(self._model, schemes, recipe.head_method, statistics, stored, tick)

    def _head_statistics(self, all_ids: list[Tensor]) -> Statistics:
        """They take a pass through the whole original, and are the same for every size of it."""
        original, basis = self._original.model, self._tools.bases.stream
        key = None if self._plan.recipe.stack.rotation else (checksum(original), [*map(identity, all_ids)])
        if key is None or self._cache.get(Statistics, (None,))[0] != key:
            catcher = BlockInputCatcher(original)
            states = (basis.apply(catcher.final_stream(ids).float()).to(self._model.dtype) for ids in all_ids)
            self._cache[Statistics] = key, head_statistics(self._model, states).H
        return Statistics(self._cache[Statistics][1])


def _percent(report: OnProgress, task: str, fraction: float) -> None:
    report(Progress(task, 100 * fraction, 100, "%"))
