"""Run the original and its variants side by side on held-out text, a block at a time, and compare each layer."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import fmean
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from qworkbench.core.csv_files import Records
from qworkbench.core.display import ORIGINAL, ByVariant, Plotted, Table
from qworkbench.core.errors import ModelError, SettingError, choices
from qworkbench.core.progress import OnProgress, Progress
from qworkbench.core.record import stored
from qworkbench.data.evaluation import Evaluation
from qworkbench.hardware.memory_maps import release_pages
from qworkbench.layers.packed_linear import effective_weight, shape_of
from qworkbench.layers.simulation import preparation_of
from qworkbench.measures.common.measure import BAR, measure
from qworkbench.measures.common.routing import expert_tokens, routing_notes, tokens_in_words
from qworkbench.measures.plots.block_map import Blocks, add_map, block_axis, colour_axis, map_height
from qworkbench.measures.plots.marks import curve
from qworkbench.measures.plots.theme import Figure, Sheet, colour, label, line
from qworkbench.models.finite import non_finite_error
from qworkbench.models.hooks import rows, watching
from qworkbench.models.loaded import LoadedModel, working_copy
from qworkbench.models.offload import run_beside
from qworkbench.models.structure.bases import Bases
from qworkbench.models.structure.basis import Basis
from qworkbench.models.structure.blocks import Block, Layer, Structure
from qworkbench.models.structure.catcher import BlockInputCatcher, Call, batches

if TYPE_CHECKING:
    from qworkbench.study import Study
    from qworkbench.study.variant import Variant


# Each is a field of VariantErrors.
METRICS = {
    "accumulated": "How far the variant has drifted by this point, with all earlier layers' errors included.",
    "local": "Each layer alone, on the original's inputs. A method may raise this to cancel earlier error.",
    "weight": "How far the weights moved. It involves no text, and says least about quality.",
}


@stored("VariantErrors")
@dataclass(frozen=True)
class VariantErrors:
    """Relative errors by layer name: the root mean square over tokens of |error| / |original|.

    accumulated: with the variant running by itself, so earlier layers' errors are included. For a layer
        that writes into the residual stream it is the stream's error after that; else its output's.
        The variant sends an expert other tokens than the original does, so there it is the stream's after the block.
    local: the layer alone, on the original's inputs. An expert that saw no token has neither of these.
    weight: |W − Ŵ| / |W|, which involves no text.
    stream: the residual stream's error after each block.
    """

    accumulated: Mapping[str, float]
    local: Mapping[str, float]
    weight: Mapping[str, float]
    stream: tuple[float, ...]


@stored("LayerErrors")
@dataclass(frozen=True, repr=False, eq=False)
class LayerErrors(Plotted, ByVariant[VariantErrors]):
    """`blocks[b]` maps each projection of block b ("mlp.down_proj") to its layer's full name.

    It lists every block. While a job runs, the entries cover only the blocks that are finished.
    expert_tokens: for each layer of an expert, how many of the `tokens` the original sent it.
    """

    blocks: tuple[Mapping[str, str], ...]
    text: str
    text_hash: str
    tokens: int
    notices: tuple[str, ...] = ()
    expert_tokens: Mapping[str, int] | None = None

    def table(self) -> Table:
        rows = []
        for name, errors in self.items():
            if errors.stream:
                worst = max(errors.local, key=errors.local.__getitem__)
                rows.append((name, f"{errors.stream[-1]:.1%}", f"{worst} ({errors.local[worst]:.1%})"))
        header = ("variant", "error after the last block", "largest local error")
        note = f"Relative errors on {self.tokens:,} tokens of {self.text}."
        return Table(header, rows, [note, *routing_notes(self.expert_tokens), *self.notices])

    def records(self) -> Records:
        rows = [
            (n, la, e.accumulated.get(la), e.local.get(la), e.weight[la]) for n, e in self.items() for la in e.weight
        ]
        header = ("variant", "layer", "accumulated", "local", "weight")
        if counts := self.expert_tokens:
            return [(*header, "tokens"), *((*row, counts.get(row[1], self.tokens)) for row in rows)]
        return [header, *rows]

    @property
    def protocol(self) -> str:
        """What results must share to be compared: the text, and how many of its tokens."""
        return f"{self.text} (hash {self.text_hash[:8]}): {self.tokens:,} tokens"

    def figure(self, *, metric: str = "accumulated", layer: str | None = None) -> Figure:
        """metric: "accumulated", "local" or "weight". layer: one to outline."""
        if not isinstance(metric, str) or metric not in METRICS:
            raise SettingError(f"There is no metric {metric!r}.", choices(metric, METRICS))
        if not self:
            raise SettingError("These errors hold no variant.", "Measure one with study.layer_errors().")

        maps = len(self)
        sheet = Sheet([map_height(self.blocks)] * maps + [150], [60] * maps)
        for row, (name, entry) in enumerate(self.items()):
            values = getattr(entry, metric)
            hovers = {key: f"{metric} error: {value:.2%}" for key, value in values.items()}
            hovers = {key: words + tokens_in_words(key, self.expert_tokens) for key, words in hovers.items()}
            dot = f'<span style="color:{colour(self.colours[name])}">●</span>'
            title = f"{dot} <b>{label(name)}</b>: {metric} error of each layer"
            add_map(sheet, title, self.blocks, values, hovers, row=row, variant=name, selected=layer)

        curves = [
            curve(
                None,
                _by_depth(entry, metric, self.blocks),
                f"{label(name)}<br>block %{{x}}: %{{y:.2%}}",
                line(self.colours[name]),
                name=label(name),
                marker={"size": 5},
            )
            for name, entry in self.items()
        ]
        meaning = "the residual stream after each block" if metric == "accumulated" else "the mean of each block"
        sheet.chart(
            f"<b>Error by depth</b>: {meaning}",
            curves,
            row=maps,
            x={**block_axis(self.blocks), "title": "block"},
            y={"title": "relative error", "tickformat": ".1~%", "rangemode": "tozero"},
        )
        largest = max(max(getattr(entry, metric).values(), default=0) for entry in self.values())
        scale = {**colour_axis(sheet, maps, tickformat=".1~%"), "cmin": 0, "cmax": largest or 1}
        return sheet.figure(coloraxis=scale, showlegend=True)


@measure("Layer errors", order=4, needs_variant=True, reused=True)
def layer_errors(
    study: "Study", *variants: "Variant | str", text: Any = None, progress: OnProgress = BAR
) -> LayerErrors:
    """Every layer's local and accumulated error, on a few windows of held-out text."""
    chosen = study.chosen(variants)
    sample = study.with_overlap_notices(study.sample(text), chosen.values())
    known = study.known("layer_errors", lambda errors: errors.text_hash == sample.protocol.text_hash, chosen)
    missing = {name: variant.loaded for name, variant in chosen.items() if name not in known}
    meter = ErrorMeter(study.model, missing, study.structure, sample, study.colours, bool(known))
    errors = meter.advance_to(len(study.structure.blocks), progress)
    if known and not errors:  # nothing was run, so the experts' tokens were not counted
        windows = [window.ids for window in sample.windows]
        errors = replace(errors, expert_tokens=expert_tokens(study.model, study.structure, windows) or None)
    return errors.with_entries(
        {name: (known | dict(errors))[name] for name in chosen if name in known or name in errors}, study.colours
    )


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
class LayerTrace:
    """What one layer saw and gave over all batches. `result` is the stream after it if it writes there."""

    input: Tensor
    output: Tensor
    result: Tensor


class ErrorMeter:
    """Compares one block at a time, so that a job can show its errors as it goes."""

    def __init__(
        self,
        original: PreTrainedModel,
        variants: Mapping[str, LoadedModel],
        structure: Structure,
        text: Evaluation,
        colours: Mapping[str, int],
        has_others: bool = False,
    ) -> None:
        ids = self._ids = batches([window.ids for window in text.windows], original.device)
        self._structure = structure
        self._done = 0
        self._original = Run.begin(original, ids)
        # One variant that cannot be compared does not stand in the others' way.
        left_out = {name: why for name, loaded in variants.items() if (why := why_no_errors(loaded, name, structure))}
        if has_others or len(left_out) < len(variants):
            variants = {name: loaded for name, loaded in variants.items() if name not in left_out}
        self._bases = {name: bases_of(loaded, name) for name, loaded in variants.items()}
        if alone := [why for name, why in left_out.items() if name in variants]:
            raise ModelError(alone[0], "Compare the two by perplexity or in chat.")
        self._variants = {name: Run.begin(loaded.model, ids) for name, loaded in variants.items()}
        self._result = LayerErrors(
            entries={name: VariantErrors({}, {}, {}, ()) for name in variants},
            colours={name: colours[name] for name in variants},
            blocks=structure.layout,
            text=text.protocol.text,
            text_hash=text.protocol.text_hash,
            tokens=sum(batch.numel() for batch in ids),
            notices=(*text.notices, *left_out.values()),
        )

    def advance_to(self, blocks: int, report: OnProgress) -> LayerErrors:
        while self._variants and self._done < blocks:
            self._measure_block(self._done)
            report(Progress("Measuring layers", self._done, blocks, "blocks", self._result))
        return self._result

    @torch.no_grad()
    def _measure_block(self, index: int) -> None:
        block = self._structure.blocks[index]
        original, expected = _trace(self._original, index, block, block.all_layers)
        sent = {la.name: expected[la.name].input.any(1) for la in block.expert_layers if la.name in expected}
        counts = {layer.name: int(sent[layer.name].sum()) if layer.name in sent else 0 for layer in block.expert_layers}
        self._check_finite(ORIGINAL, original)
        runs, entries = {}, {}
        for name, run in self._variants.items():
            old = self._result[name]
            accumulated, local, weight = dict(old.accumulated), dict(old.local), dict(old.weight)
            modules = {layer: counterpart(run.model, layer, name) for layer in block.layers}
            runs[name], found = _trace(run, index, block, block.layers)
            self._check_finite(name, runs[name])
            bases = self._bases[name]
            for layer, module in modules.items():
                # Any transform is undone, so that every variant is judged in the original's own terms.
                right, output = expected[layer.name], bases.output(layer.name)
                local[layer.name] = _local_error(module, layer, run, bases, right.input, right.output)
                accumulated[layer.name] = relative_error(output.undo(rows(found[layer.name].result)), right.result)
                weight[layer.name] = weight_error(module, unrounded_weight(original.model, module, layer, bases))
            stream = relative_error(bases.stream.undo(rows(_joined(runs[name].streams))), _joined(original.streams))
            for layer in block.expert_layers:
                if (expert := _like(run.model, layer)) is None:  # another tool's checkpoint may keep them stacked
                    continue
                weight[layer.name] = weight_error(expert, unrounded_weight(original.model, expert, layer, bases))
                if counts[layer.name]:
                    right, own = expected[layer.name], sent[layer.name]
                    local[layer.name] = _local_error(expert, layer, run, bases, right.input[own], right.output[own])
                    accumulated[layer.name] = stream
            entries[name] = VariantErrors(accumulated, local, weight, (*old.stream, stream))
            del found  # or it would still be held while the next variant is traced
        release_pages()
        self._original, self._variants = original, runs
        all_counts = {**(self._result.expert_tokens or {}), **counts} or None
        self._result, self._done = replace(self._result, entries=entries, expert_tokens=all_counts), index + 1

    def _check_finite(self, name: str, run: Run) -> None:
        for ids, stream in zip(self._ids, run.streams, strict=True):
            if not stream.isfinite().all():
                raise non_finite_error(name, run.model, ids, self._original.model)


def _local_error(module: nn.Module, layer: Layer, run: Run, bases: Bases, given: Tensor, expected: Tensor) -> float:
    given = bases.input(layer.name).apply(rows(given)).to(run.model.device, run.model.dtype)
    return relative_error(bases.output(layer.name).undo(rows(run_beside(module, given))), expected)


def relative_error(found: Tensor, expected: Tensor) -> float:
    """Each token counts alike. A plain ratio of norms would show only the few tokens with huge activations."""
    expected = rows(expected)
    errors = (rows(found).to(expected.device) - expected).square().sum(1)
    sizes = expected.square().sum(1)
    return float(torch.where(sizes > 0, errors / sizes, 0).mean().sqrt())


def why_no_errors(loaded: LoadedModel, name: str, structure: Structure) -> str:
    """Why a variant's layers cannot be set beside the original's; or nothing."""
    try:
        bases_of(loaded, name)
        for block in structure.blocks:
            for layer in block.layers:
                counterpart(loaded.model, layer, name)
    except ModelError as error:
        return error.cause
    return ""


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
    if (module := _like(model, layer)) is not None:
        return module
    raise ModelError(
        f"{name} has no layer like the original's {layer.name}, so their layers cannot be compared.",
        "Compare the two by perplexity or in chat.",
    )


def _like(model: PreTrainedModel, layer: Layer) -> nn.Module | None:
    try:
        module = model.get_submodule(layer.name)
        return module if shape_of(module) == (layer.outputs, layer.inputs) else None
    except AttributeError:
        return None


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1, tensor.shape[-1]) for tensor in tensors])


def _trace(run: Run, index: int, block: Block, layers: list[Layer]) -> tuple[Run, dict[str, LayerTrace]]:
    writers = {linear_group.layers[0].name for linear_group in block.linear_groups if linear_group.writes_stream}
    seen: dict[str, list[tuple[Tensor, Tensor]]] = {}

    def observe(name: str, given: Tensor, output: Any) -> None:
        seen.setdefault(name, []).append((given, output.clone()))  # some families add to it in place

    # A copy, since another thread may be using the model itself.
    module = working_copy(run.model.get_submodule(block.path), run.model.device, run.model.dtype)
    with watching({layer.name: module.get_submodule(layer.projection) for layer in layers}, observe):
        after = [calls[index](module, stream) for calls, stream in zip(run.calls, run.streams, strict=True)]

    traces, stream = {}, _joined(run.streams)
    for name, pairs in seen.items():
        given, output = (_joined(list(tensors)) for tensors in zip(*pairs, strict=True))
        if name in writers:
            stream = stream + output
        traces[name] = LayerTrace(given, output, stream if name in writers else output)
    return replace(run, streams=after), traces


def _by_depth(entry: VariantErrors, metric: str, blocks: Blocks) -> list[float]:
    if metric == "accumulated":
        return list(entry.stream)
    values = getattr(entry, metric)
    finished = blocks[: len(entry.stream)]
    return [fmean([values[name] for name in block.values() if name in values] or [0]) for block in finished]
