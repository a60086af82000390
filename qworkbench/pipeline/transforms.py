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

from qworkbench.models.bases import Bases
from qworkbench.models.folds import Fold
from qworkbench.models.hooks import rows, watching
from qworkbench.models.shell import Call, Shell
from qworkbench.models.structure import PROBE_TOKENS, Stage, Structure
from qworkbench.models.team import team
from qworkbench.pipeline.edit import BlockEdit, Probe, same_function, set_parameter, unproved
from qworkbench.pipeline.findings import read_finding
from qworkbench.pipeline.quarot import QuaRot
from qworkbench.pipeline.solve import finite, fit_of
from qworkbench.quant.awq import search_scales
from qworkbench.quant.hessian import HessianSum
from qworkbench.quant.smoothquant import smoothing_scales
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
        stream, self._calls = Shell(model).enter(self._ids)
        self._stream = stream.float()
        self._quarot = None
        if "rotation" in recipe._stack:
            self._quarot = QuaRot(model, structure, recipe.seed or 0, recipe.rotation != "random")
            self.bases.stream = self._quarot.stream
            self._rotate_ends(model, self._quarot)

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

    def _rotate_ends(self, model: PreTrainedModel, quarot: QuaRot) -> None:
        tensors = quarot.rotated_ends()
        original, rotated = (
            _float32_ends(model, {name: model.get_parameter(name) for name in tensors}),
            _float32_ends(model, tensors),
        )
        stream = original.enter(self._ids)[0]
        if not same_function(rotated.enter(self._ids)[0], quarot.stream.apply(stream)):
            raise unproved("quarot", "the embeddings")
        if not same_function(rotated.logits(quarot.stream.apply(stream)), original.logits(stream)):
            raise unproved("quarot", "the head")
        quarot.install_ends(tensors)

    def _scale(self, edit: BlockEdit, method: str, batches: Batches) -> None:
        # SmoothQuant, as published, smooths only what comes out of a norm.
        folds = [fold for fold in self.folds if method == "awq" or fold.gain_offset is not None]
        folds = [fold for fold in folds if any(layer.name in self._schemes for layer in fold.stage.layers)]
        if self._recipe.scale_shared_values is False:
            folds = [fold for fold in folds if len(fold.rows.unique()) == len(fold.rows)]
        if not folds:
            self.notices.append(f"{method!r} found nothing in {edit.block.path} that it could scale.")
            return
        if is_file(self._recipe.awq_scales):
            self._scale_as_saved(edit, folds, str(self._recipe.awq_scales))
            return
        sums = _sum_inputs(edit.module, [fold.stage for fold in folds], method == "awq", batches)
        for fold in folds:
            layers = [
                (edit.weight(layer), fit_of(self._recipe, layer, self._schemes[layer.name], self._scale_dtype))
                for layer in fold.stage.layers
                if layer.name in self._schemes
            ]
            found = sums[fold.stage]
            finite(found.peaks, f"The calibration input of {fold.stage.layers[0].name}")
            if found.hessian is None:
                weight_peaks = torch.cat([W for W, _ in layers]).abs().amax(0)
                t = smoothing_scales(found.peaks, weight_peaks, self._recipe.smoothing or 0)
            else:
                both = self._recipe.awq_scales == "both"
                t = search_scales(
                    layers, team().sum(found.hessian.total()), found.magnitudes, both, fold.share, self._scale_dtype
                )
            edit.fold(fold, edit.storable(fold, team().from_member(t), self._scale_dtype))

    def _scale_as_saved(self, edit: BlockEdit, folds: list[Fold], path: str) -> None:
        found = {fold: read_finding(path, "scales", fold.stage.layers[0].name, fold.rows.shape) for fold in folds}
        if all(t is None for t in found.values()):
            self.notices.append(f"{path} has no scales for {edit.block.path}, so it was not scaled.")
        for fold, t in found.items():
            if t is not None:
                edit.fold(fold, edit.storable(fold, fold.share(t.to(fold.rows.device)), self._scale_dtype))


def _float32_ends(model: PreTrainedModel, tensors: Mapping[str, Tensor]) -> Shell:
    shell = Shell(model)
    for name, tensor in tensors.items():
        set_parameter(shell.model, name, tensor, torch.float32)
    return shell


def _sum_inputs(
    module: nn.Module, stages: list[Stage], with_hessians: bool, batches: Batches
) -> dict[Stage, InputSums]:
    device = next(module.parameters()).device
    sums, tokens = {}, 0
    for stage in stages:
        width = stage.layers[0].inputs
        hessian = HessianSum(width, device) if with_hessians else None
        sums[stage.layers[0].projection] = InputSums(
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
        found.magnitudes = team().sum(found.magnitudes) / team().sum(found.peaks.new_tensor(tokens))
        found.peaks = team().max(found.peaks)
    return {stage: sums[stage.layers[0].projection] for stage in stages}
