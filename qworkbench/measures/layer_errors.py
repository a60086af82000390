"""Run the original and its variants side by side on held-out text, a block at a time, and compare each layer."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from qworkbench.core.display import ORIGINAL
from qworkbench.core.errors import ModelError
from qworkbench.core.progress import OnProgress, Progress
from qworkbench.data.evaluation import Evaluation
from qworkbench.hardware.memory_maps import release_pages
from qworkbench.layers.packed_linear import effective_weight, shape_of
from qworkbench.layers.simulation import preparation_of
from qworkbench.models.finite import non_finite_error
from qworkbench.models.hooks import rows, watching
from qworkbench.models.loaded import LoadedModel, working_copy
from qworkbench.models.offload import run_beside
from qworkbench.models.structure.bases import Bases
from qworkbench.models.structure.basis import Basis
from qworkbench.models.structure.blocks import Block, Layer, Structure
from qworkbench.models.structure.catcher import BlockInputCatcher, Call, batches
from qworkbench.results.layers import LayerErrors, VariantErrors


@dataclass(frozen=True)
class Run:
    """One model on its way through the text: for each batch, its stream so far and its calls to the blocks."""

    model: PreTrainedModel
    streams: list[Tensor]
    calls: list[list[Call]]

    @classmethod
    def begin(cls, model: PreTrainedModel, ids: list[Tensor]) -> "Run":
        catcher = BlockInputCatcher(model)
        streams, calls = zip(*map(catcher.enter, ids), strict=True)
        return cls(model, list(streams), list(calls))


@dataclass(frozen=True)
class Trace:
    """What one layer saw and gave over all batches. `result` is the stream after it if it writes there."""

    input: Tensor
    output: Tensor
    result: Tensor


class ErrorMeter:
    def __init__(
        self,
        original: PreTrainedModel,
        variants: Mapping[str, LoadedModel],
        structure: Structure,
        text: Evaluation,
        colours: Mapping[str, int],
    ) -> None:
        ids = self._ids = batches([window.ids for window in text.windows], original.device)
        self._structure = structure
        self._done = 0
        self._original = Run.begin(original, ids)
        # One variant that cannot be compared does not stand in the others' way.
        left_out = [name for name, loaded in variants.items() if loaded.bases is None]
        if len(left_out) < len(variants):
            variants = {name: loaded for name, loaded in variants.items() if name not in left_out}
        self._bases = {name: bases_of(loaded, name) for name, loaded in variants.items()}
        self._variants = {name: Run.begin(loaded.model, ids) for name, loaded in variants.items()}
        self._result = LayerErrors(
            entries={name: VariantErrors({}, {}, {}, ()) for name in variants},
            colours={name: colours[name] for name in variants},
            blocks=structure.layout,
            text=text.protocol.text,
            text_hash=text.protocol.text_hash,
            tokens=sum(batch.numel() for batch in ids),
            notices=(*text.notices, *(_unknown_basis(name).cause for name in left_out)),
        )

    def advance_to(self, blocks: int, report: OnProgress) -> LayerErrors:
        while self._done < blocks:
            self._measure_block(self._done)
            report(Progress("Measuring layers", self._done, blocks, "blocks", self._result))
        return self._result

    @torch.no_grad()
    def _measure_block(self, index: int) -> None:
        block = self._structure.blocks[index]
        original, expected = _trace(self._original, index, block)
        self._check_finite(ORIGINAL, original)
        runs, entries = {}, {}
        for name, run in self._variants.items():
            old = self._result[name]
            accumulated, local, weight = dict(old.accumulated), dict(old.local), dict(old.weight)
            modules = {layer: counterpart(run.model, layer, name) for layer in block.layers}
            runs[name], found = _trace(run, index, block)
            self._check_finite(name, runs[name])
            bases = self._bases[name]
            for layer, module in modules.items():
                # Any transform is undone, so that every variant is judged in the original's own terms.
                right, output = expected[layer.name], bases.output(layer.name)
                given = bases.input(layer.name).apply(rows(right.input)).to(run.model.device, run.model.dtype)
                local[layer.name] = relative_error(output.undo(rows(run_beside(module, given))), right.output)
                accumulated[layer.name] = relative_error(output.undo(rows(found[layer.name].result)), right.result)
                weight[layer.name] = weight_error(module, unrounded_weight(original.model, module, layer, bases))
            stream = relative_error(bases.stream.undo(rows(_joined(runs[name].streams))), _joined(original.streams))
            entries[name] = VariantErrors(accumulated, local, weight, (*old.stream, stream))
            del found  # or it would still be held while the next variant is traced
        release_pages()
        self._original, self._variants = original, runs
        self._result, self._done = replace(self._result, entries=entries), index + 1

    def _check_finite(self, name: str, run: Run) -> None:
        for ids, stream in zip(self._ids, run.streams, strict=True):
            if not stream.isfinite().all():
                raise non_finite_error(name, run.model, ids, self._original.model)


def relative_error(found: Tensor, expected: Tensor) -> float:
    """Each token counts alike. A plain ratio of norms would show only the few tokens with huge activations."""
    expected = rows(expected)
    errors = (rows(found).to(expected.device) - expected).square().sum(1)
    sizes = expected.square().sum(1)
    return float(torch.where(sizes > 0, errors / sizes, 0).mean().sqrt())


def bases_of(loaded: LoadedModel, name: str) -> Bases:
    if loaded.bases is None:
        raise _unknown_basis(name)
    return loaded.bases


def _unknown_basis(name: str) -> ModelError:
    return ModelError(
        f"{name} has no layer errors: its layers were scaled or rotated, and a checkpoint does not record how.",
        "Compare it by perplexity or in chat, or make it again here.",
    )


def input_basis(module: nn.Module, layer: Layer, bases: Bases) -> Basis:
    """What has been done to an input by the time it meets the variant's weights."""
    return bases.input(layer.name).then(preparation_of(module).rotation)


def unrounded_weight(original: PreTrainedModel, module: nn.Module, layer: Layer, bases: Bases) -> Tensor:
    """The original's weight, after the variant's transforms."""
    W = effective_weight(original.get_submodule(layer.name)).to(original.device)
    return bases.output(layer.name).writer(input_basis(module, layer, bases).reader(W))


def weight_error(layer: nn.Module, W: Tensor) -> float:
    return float((effective_weight(layer).to(W.device) - W).norm() / W.norm().clamp(min=1e-30))


def counterpart(model: PreTrainedModel, layer: Layer, name: str) -> nn.Module:
    """The variant's own version of one of the original's layers."""
    try:
        module = model.get_submodule(layer.name)
        if shape_of(module) == (layer.outputs, layer.inputs):
            return module
    except AttributeError:
        pass
    raise ModelError(
        f"{name} has no layer like the original's {layer.name}, so their layers cannot be compared.",
        "Compare the two by perplexity or in chat.",
    )


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1, tensor.shape[-1]) for tensor in tensors])


def _trace(run: Run, index: int, block: Block) -> tuple[Run, dict[str, Trace]]:
    writers = {linear_group.layers[0].name for linear_group in block.linear_groups if linear_group.writes_stream}
    seen: dict[str, list[tuple[Tensor, Tensor]]] = {}

    def observe(name: str, given: Tensor, output: Any) -> None:
        seen.setdefault(name, []).append((given, output.clone()))  # some families add to it in place

    # A copy, since another thread may be using the model itself.
    module = working_copy(run.model.get_submodule(block.path), run.model.device, run.model.dtype)
    with watching({layer.name: module.get_submodule(layer.projection) for layer in block.layers}, observe):
        after = [calls[index](module, stream) for calls, stream in zip(run.calls, run.streams, strict=True)]

    traces, stream = {}, _joined(run.streams)
    for name, pairs in seen.items():
        given, output = (_joined(list(tensors)) for tensors in zip(*pairs, strict=True))
        if name in writers:
            stream = stream + output
        traces[name] = Trace(given, output, stream if name in writers else output)
    return replace(run, streams=after), traces
