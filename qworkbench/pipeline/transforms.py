"""Scale and rotate each block before it is rounded, and prove that it still computes the same.

The proof follows a few tokens through the original. The embeddings, every block and the head are each
checked in turn against it, in float32, which together shows that the logits are unchanged.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from qworkbench.hardware.process_group import process_group
from qworkbench.methods.awq import search_scales
from qworkbench.methods.common.awq_files import read_finding
from qworkbench.methods.common.block_edit import BlockEdit, Probe, same_function, set_parameter, unproved
from qworkbench.methods.common.hessian import HessianSum
from qworkbench.methods.quarot import QuaRot
from qworkbench.methods.smoothquant import smoothing_scales
from qworkbench.models.hooks import rows, watching
from qworkbench.models.structure.bases import Bases
from qworkbench.models.structure.blocks import PROBE_TOKENS, LinearGroup, Structure
from qworkbench.models.structure.catcher import BlockInputCatcher, Call
from qworkbench.models.structure.folds import Fold
from qworkbench.pipeline.solve import finite, fit_of
from qworkbench.recipe import Recipe, Scheme
from qworkbench.recipe.settings import is_file

Batches = Callable[[], Iterable[tuple[Call, Tensor]]]


@dataclass
class InputSums:
    """What the scaling methods need to know of a stage's input."""

    hessian: HessianSum | None
    magnitudes: Tensor
    peaks: Tensor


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
        self._quarot = None
        if "rotation" in recipe._stack:
            self._quarot = QuaRot(model, structure, recipe.seed or 0, recipe.rotation != "random")
            self.bases.stream = self._quarot.stream
            self._rotate_embeddings(model, self._quarot)

    def apply(self, index: int, module: nn.Module, batches: Batches) -> None:
        block, call, head_size = self._structure.blocks[index], self._calls[index], self._structure.head_size
        edit = BlockEdit(block, module)
        before = Probe(call, self._stream, edit.run(call, self._stream))
        self._stream, stream = before.leaving, self.bases.stream
        probe = Probe(call, stream.apply(before.entering), stream.apply(before.leaving))
        if self._quarot:
            self._quarot.rotate_block(edit, before)
            if self._recipe.online_rotations:
                self._quarot.add_online_rotations(edit)
            edit.prove(probe, "quarot")
            edit.install(self.bases)
        # Installing rounds to the model's dtype, so what follows is proved against the block as it now stands.
        edit = BlockEdit(block, module)
        probe = Probe(call, probe.entering, edit.run(call, probe.entering))
        self.folds = edit.folds(probe, head_size)
        if (method := self._recipe._stack.get("scaling")) and self._recipe.awq_scales != "none":
            self._scale(edit, method, batches)
            edit.prove(probe, method)
            edit.install(self.bases)

    def state(self) -> dict[str, Tensor]:
        """What `apply` carries from one block to the next."""
        return {"probe": self._stream, **({"generator": self._quarot.generator.get_state()} if self._quarot else {})}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self._stream = state["probe"].to(self._stream.device)
        if self._quarot:
            self._quarot.generator.set_state(state["generator"])

    def _rotate_embeddings(self, model: PreTrainedModel, quarot: QuaRot) -> None:
        tensors = quarot.rotated_embeddings()
        original, rotated = (
            _float32_embeddings(model, {name: model.get_parameter(name) for name in tensors}),
            _float32_embeddings(model, tensors),
        )
        stream = original.enter(self._ids)[0]
        if not same_function(rotated.enter(self._ids)[0], quarot.stream.apply(stream)):
            raise unproved("quarot", "the embeddings")
        if not same_function(rotated.logits(quarot.stream.apply(stream)), original.logits(stream)):
            raise unproved("quarot", "the head")
        quarot.install_embeddings(tensors)

    def _scale(self, edit: BlockEdit, method: str, batches: Batches) -> None:
        # SmoothQuant, as published, smooths only what comes out of a norm.
        folds = [fold for fold in self.folds if method == "awq" or fold.gain_offset is not None]
        folds = [fold for fold in folds if any(layer.name in self._schemes for layer in fold.linear_group.layers)]
        if self._recipe.scale_shared_values is False:
            folds = [fold for fold in folds if len(fold.rows.unique()) == len(fold.rows)]
        if not folds:
            self.notices.append(f"{method!r} found nothing in {edit.block.path} that it could scale.")
            return
        if is_file(self._recipe.awq_scales):
            self._scale_as_saved(edit, folds, str(self._recipe.awq_scales))
            return
        sums = _sum_inputs(edit.module, [fold.linear_group for fold in folds], method == "awq", batches)
        for fold in folds:
            layers = [
                (edit.weight(layer), fit_of(self._recipe, layer, self._schemes[layer.name], self._scale_dtype))
                for layer in fold.linear_group.layers
                if layer.name in self._schemes
            ]
            found = sums[fold.linear_group]
            finite(found.peaks, f"The calibration input of {fold.linear_group.layers[0].name}")
            if found.hessian is None:
                weight_peaks = torch.cat([W for W, _ in layers]).abs().amax(0)
                t = smoothing_scales(found.peaks, weight_peaks, self._recipe.smoothing or 0)
            else:
                both = self._recipe.awq_scales == "both"
                t = search_scales(
                    layers,
                    process_group().sum(found.hessian.total()),
                    found.magnitudes,
                    both,
                    fold.share,
                    self._scale_dtype,
                )
            edit.fold(fold, edit.storable(fold, process_group().from_member(t), self._scale_dtype))

    def _scale_as_saved(self, edit: BlockEdit, folds: list[Fold], path: str) -> None:
        found = {
            fold: read_finding(path, "scales", fold.linear_group.layers[0].name, fold.rows.shape) for fold in folds
        }
        if all(t is None for t in found.values()):
            self.notices.append(f"{path} has no scales for {edit.block.path}, so it was not scaled.")
        for fold, t in found.items():
            if t is not None:
                edit.fold(fold, edit.storable(fold, fold.share(t.to(fold.rows.device)), self._scale_dtype))


def _float32_embeddings(model: PreTrainedModel, tensors: Mapping[str, Tensor]) -> BlockInputCatcher:
    catcher = BlockInputCatcher(model)
    for name, tensor in tensors.items():
        set_parameter(catcher.model, name, tensor, torch.float32)
    return catcher


def _sum_inputs(
    module: nn.Module, linear_groups: list[LinearGroup], with_hessians: bool, batches: Batches
) -> dict[LinearGroup, InputSums]:
    device = next(module.parameters()).device
    sums, tokens = {}, 0
    for linear_group in linear_groups:
        width = linear_group.layers[0].inputs
        hessian = HessianSum(width, device) if with_hessians else None
        sums[linear_group.layers[0].projection] = InputSums(
            hessian, *torch.zeros(2, width, device=device, dtype=torch.float32)
        )

    def observe(name: str, given: Tensor, output: Any) -> None:
        X, found = rows(given), sums[name]
        found.magnitudes = found.magnitudes + X.abs().sum(0)
        found.peaks = torch.maximum(found.peaks, X.abs().amax(0))
        if found.hessian:
            found.hessian.add(X)

    with watching({name: module.get_submodule(name) for name in sums}, observe):
        for call, stream in batches():
            call(module, stream)
            tokens += stream.shape[:-1].numel()
    for found in sums.values():
        found.magnitudes = process_group().sum(found.magnitudes) / process_group().sum(found.peaks.new_tensor(tokens))
        found.peaks = process_group().max(found.peaks)
    return {linear_group: sums[linear_group.layers[0].projection] for linear_group in linear_groups}
