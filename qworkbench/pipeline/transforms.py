"""Scale and rotate each block before it is rounded, and prove that it still computes the same.

The proof follows a few tokens through the original. The embeddings, every block and the head are each
checked in turn against it, in float32, which together shows that the logits are unchanged.
"""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from qworkbench.hardware.process_group import process_group
from qworkbench.methods.common.block_edit import BlockEdit, Probe, same_function, set_parameter, unproved
from qworkbench.methods.common.method import ScalingMethod
from qworkbench.methods.common.problem import InputSums, ScalingProblem
from qworkbench.models.finite import finite
from qworkbench.models.structure.bases import Bases
from qworkbench.models.structure.blocks import PROBE_TOKENS, LinearGroup, Structure
from qworkbench.models.structure.catcher import BlockInputCatcher
from qworkbench.models.structure.folds import Fold
from qworkbench.pipeline.input_sums import sum_inputs
from qworkbench.planning.plan import Plan
from qworkbench.planning.resolve import fit_of


class Transforms:
    """Making one rotates the embeddings and the head, if the recipe rotates. `apply` then takes each block in turn."""

    def __init__(self, model: PreTrainedModel, structure: Structure, plan: Plan, scale_dtype: torch.dtype) -> None:
        self.bases = Bases()
        self.folds: list[Fold] = []  # those of the block that was last applied
        self.notices: list[str] = []
        self._structure = structure
        self._recipe, self._schemes = plan.recipe, plan.layers
        self._scale_dtype = scale_dtype
        self._ids = torch.arange(PROBE_TOKENS)[None]
        stream, self._calls = BlockInputCatcher(model).enter(self._ids)
        self._stream = stream.float()
        self._rotator = None
        if rotation := plan.recipe.stack.rotation:
            self._rotator, self._method_name = rotation.start(model, structure), rotation.name
            self.bases.stream = self._rotator.stream
            self._rotate_embeddings(model, self._rotator)

    def apply(self, index: int, module: nn.Module, run_all: Callable[[], None]) -> None:
        block, call, head_size = self._structure.blocks[index], self._calls[index], self._structure.head_size
        edit = BlockEdit(block, module)
        before = Probe(call, self._stream, edit.run(call, self._stream))
        self._stream, stream = before.leaving, self.bases.stream
        probe = Probe(call, stream.apply(before.entering), stream.apply(before.leaving))
        if self._rotator:
            self._rotator.rotate_block(edit, before)
            edit.prove(probe, self._method_name)
            edit.install(self.bases)
        # Installing rounds to the model's dtype, so what follows is proved against the block as it now stands.
        edit = BlockEdit(block, module)
        probe = Probe(call, probe.entering, edit.run(call, probe.entering))
        self.folds = edit.folds(probe, head_size)
        if (method := self._recipe.stack.scaling) and (folds := method.folds(self.folds)) is not None:
            self._scale(edit, method, folds, run_all)
            edit.prove(probe, method.name)
            edit.install(self.bases)

    def state(self) -> dict[str, Tensor]:
        """What `apply` carries from one block to the next."""
        return {"probe": self._stream, **({"generator": self._rotator.generator.get_state()} if self._rotator else {})}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self._stream = state["probe"].to(self._stream.device)
        if self._rotator:
            self._rotator.generator.set_state(state["generator"])

    def _rotate_embeddings(self, model: PreTrainedModel, rotator: Any) -> None:
        tensors = rotator.rotated_embeddings()
        original = _float32_embeddings(model, {name: model.get_parameter(name) for name in tensors})
        rotated = _float32_embeddings(model, tensors)
        stream = original.enter(self._ids)[0]
        if not same_function(rotated.enter(self._ids)[0], rotator.stream.apply(stream)):
            raise unproved(self._method_name, "the embeddings")
        if not same_function(rotated.logits(rotator.stream.apply(stream)), original.logits(stream)):
            raise unproved(self._method_name, "the head")
        rotator.install_embeddings(tensors)

    def _scale(self, edit: BlockEdit, method: ScalingMethod, folds: list[Fold], run_all: Callable[[], None]) -> None:
        folds = [fold for fold in folds if any(layer.name in self._schemes for layer in fold.linear_group.layers)]
        groups, scaled = [fold.linear_group for fold in folds], False
        sums = cache(partial(sum_inputs, edit.module, groups, run_all, method.scales_by_hessian))

        def inputs(group: LinearGroup) -> InputSums:
            finite(sums()[group].peaks, f"The calibration input of {group.layers[0].name}")
            return sums()[group]

        for fold, group in zip(folds, groups, strict=True):
            layers = [
                (edit.weight(layer), fit_of(self._recipe, layer, self._schemes[layer.name], self._scale_dtype))
                for layer in group.layers
                if layer.name in self._schemes
            ]
            problem = ScalingProblem(group.layers[0].name, layers, partial(inputs, group), fold.share)
            if (t := method.scales(problem)) is not None:
                edit.fold(fold, edit.storable(fold, process_group().from_member(t), self._scale_dtype))
                scaled = True
        if not folds:
            self.notices.append(f"{method.name!r} found nothing in {edit.block.path} that it could scale.")
        elif not scaled:
            source = [*method.files, method.name][0]
            self.notices.append(f"{source} has no scales for {edit.block.path}, so it was not scaled.")


def _float32_embeddings(model: PreTrainedModel, tensors: Mapping[str, Tensor]) -> BlockInputCatcher:
    catcher = BlockInputCatcher(model)
    for name, tensor in tensors.items():
        set_parameter(catcher.model, name, tensor, torch.float32)
    return catcher
