"""Scale and rotate each block before it is rounded, and prove that it still computes the same.

The proof follows a few tokens through the original. The embeddings, every block and the head are each
checked in turn against it, in float32, which together shows that the logits are unchanged.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from qworkbench.grids.common.scheme import Scheme
from qworkbench.hardware.process_group import process_group
from qworkbench.methods.common.block_edit import BlockEdit, Probe, same_function, set_parameter, unproved
from qworkbench.methods.common.hessian import HessianSum
from qworkbench.methods.common.method import ScalingMethod
from qworkbench.methods.common.problem import InputSums, ScalingProblem
from qworkbench.models.finite import finite
from qworkbench.models.hooks import rows, watching
from qworkbench.models.structure.bases import Bases
from qworkbench.models.structure.blocks import PROBE_TOKENS, LinearGroup, Structure
from qworkbench.models.structure.catcher import BlockInputCatcher, Call
from qworkbench.models.structure.folds import Fold
from qworkbench.planning.resolve import fit_of
from qworkbench.recipe import Recipe

Batches = Callable[[], Iterable[tuple[Call, Tensor]]]


class Transforms:
    """Making one rotates the model's two ends, if the recipe rotates. `apply` then takes the blocks in order."""

    def __init__(
        self,
        model: PreTrainedModel,
        structure: Structure,
        recipe: Recipe,
        schemes: Mapping[str, Scheme],
        scale_dtype: torch.dtype,
    ) -> None:
        self.bases = Bases()
        self.folds: list[Fold] = []  # those of the block that was last applied
        self.notices: list[str] = []
        self._structure = structure
        self._recipe = recipe
        self._schemes = schemes
        self._scale_dtype = scale_dtype
        self._ids = torch.arange(PROBE_TOKENS)[None]
        stream, self._calls = BlockInputCatcher(model).enter(self._ids)
        self._stream = stream.float()
        self._rotator = None
        if rotation := recipe.stack.rotation:
            self._rotator, self._method_name = rotation.start(model, structure), rotation.name
            self.bases.stream = self._rotator.stream
            self._rotate_embeddings(model, self._rotator)

    def apply(self, index: int, module: nn.Module, batches: Batches) -> None:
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
            self._scale(edit, method, folds, batches)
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
        original, rotated = (
            _float32_embeddings(model, {name: model.get_parameter(name) for name in tensors}),
            _float32_embeddings(model, tensors),
        )
        stream = original.enter(self._ids)[0]
        if not same_function(rotated.enter(self._ids)[0], rotator.stream.apply(stream)):
            raise unproved(self._method_name, "the embeddings")
        if not same_function(rotated.logits(rotator.stream.apply(stream)), original.logits(stream)):
            raise unproved(self._method_name, "the head")
        rotator.install_embeddings(tensors)

    def _scale(self, edit: BlockEdit, method: ScalingMethod, folds: list[Fold], batches: Batches) -> None:
        folds = [fold for fold in folds if any(layer.name in self._schemes for layer in fold.linear_group.layers)]
        groups, scaled = [fold.linear_group for fold in folds], False
        sums = cache(partial(_sum_inputs, edit.module, groups, method.scales_by_hessian, batches))

        def inputs(group: LinearGroup) -> InputSums:
            return sums()[group]

        for fold, group in zip(folds, groups, strict=True):
            layers = [
                (edit.weight(layer), fit_of(self._recipe, layer, self._schemes[layer.name], self._scale_dtype))
                for layer in group.layers
                if layer.name in self._schemes
            ]
            if (
                t := method.scales(ScalingProblem(group.layers[0].name, layers, partial(inputs, group), fold.share))
            ) is not None:
                edit.fold(fold, edit.storable(fold, process_group().from_member(t), self._scale_dtype))
                scaled = True
        if not folds:
            self.notices.append(f"{method.name!r} found nothing in {edit.block.path} that it could scale.")
        elif not scaled:
            self.notices.append(
                f"{[*method.files, method.name][0]} has no scales for {edit.block.path}, so it was not scaled."
            )


def _float32_embeddings(model: PreTrainedModel, tensors: Mapping[str, Tensor]) -> BlockInputCatcher:
    catcher = BlockInputCatcher(model)
    for name, tensor in tensors.items():
        set_parameter(catcher.model, name, tensor, torch.float32)
    return catcher


def _sum_inputs(
    module: nn.Module, linear_groups: list[LinearGroup], with_hessians: bool, batches: Batches
) -> dict[LinearGroup, InputSums]:
    device, tokens = next(module.parameters()).device, 0
    firsts = {group.layers[0].projection: group.layers[0] for group in linear_groups}
    hessians = {name: HessianSum(layer.inputs, device) for name, layer in firsts.items() if with_hessians}
    magnitudes = {name: torch.zeros(layer.inputs, device=device, dtype=torch.float32) for name, layer in firsts.items()}
    peaks = dict(magnitudes)

    def observe(name: str, given: Tensor, output: Any) -> None:
        X = rows(given)
        magnitudes[name], peaks[name] = magnitudes[name] + X.abs().sum(0), torch.maximum(peaks[name], X.abs().amax(0))
        if with_hessians:
            hessians[name].add(X)

    with watching({name: module.get_submodule(name) for name in firsts}, observe):
        for call, stream in batches():
            call(module, stream)
            tokens += stream.shape[:-1].numel()
    everyone = process_group()
    sums = (
        InputSums(
            everyone.sum(magnitudes[name]) / everyone.sum(peaks[name].new_tensor(tokens)),
            finite(everyone.max(peaks[name]), f"The calibration input of {layer.name}"),
            everyone.sum(hessians[name].total()) if with_hessians else None,
        )
        for name, layer in firsts.items()
    )
    return dict(zip(linear_groups, sums, strict=True))
