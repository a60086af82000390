"""How much each layer's error matters to the predictions: estimated for all, and measured for some."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from qworkbench.core.csv_files import Records
from qworkbench.core.display import OfVariant, Table
from qworkbench.core.errors import SettingError, choices, warn
from qworkbench.core.progress import OnProgress, Progress
from qworkbench.core.record import stored
from qworkbench.data.evaluation import Evaluation, Protocol, make_evaluation
from qworkbench.hardware.devices import explaining_memory_errors
from qworkbench.measures.common.measure import BAR, MEASURES, measure
from qworkbench.measures.common.routing import expert_tokens, routing_notes, tokens_in_words
from qworkbench.measures.common.swapping import Judge, run_trials
from qworkbench.measures.layer_errors import bases_of, counterpart
from qworkbench.measures.plots.block_map import add_map, block_axis, colour_axis, map_height
from qworkbench.measures.plots.marks import curve, dots
from qworkbench.measures.plots.theme import ACCENT, FAINT, NEUTRAL, Figure, Sheet, colour, go, label
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.structure.bases import Bases
from qworkbench.models.structure.blocks import Structure
from qworkbench.models.structure.patterns import checked_pattern, matches
from qworkbench.pipeline.sensitivity import estimate_sensitivity

if TYPE_CHECKING:
    from qworkbench.study import Study
    from qworkbench.study.variant import Variant


LISTED = 8
DECADES = 3  # a layer that matters less than this far below the worst has the faintest colour
_LOG = {"type": "log", "exponentformat": "power", "dtick": 1}


@stored("Sensitivity")
@dataclass(frozen=True, repr=False, eq=False)
class Sensitivity(OfVariant):
    """KL from the original, in nats a token. `only` and `all_but` have what was measured, by layer or block name.

    estimate, block_estimate: for every layer and block, the KL with only it quantized, from one backward pass.
    only: the original, with only this taken from the variant.
    all_but: the variant, with only this restored. `whole` is the variant as it is, once anything is measured.
    expert_tokens: for each layer of an expert, how many tokens the original sent it. With none, its KL is 0.
    """

    blocks: tuple[Mapping[str, str], ...]
    estimate: Mapping[str, float]
    block_estimate: Mapping[str, float]
    only: Mapping[str, float]
    all_but: Mapping[str, float]
    whole: float | None
    protocol: Protocol
    notices: tuple[str, ...] = ()
    expert_tokens: Mapping[str, int] | None = None

    def agreement(self, of: str = "layers") -> float | None:
        """The rank correlation of estimate and measurement, over the measured "layers" or "blocks". It needs three."""
        if of not in ("layers", "blocks"):
            raise SettingError(f"There is no agreement of {of!r}.", "Give 'layers' or 'blocks'.")
        estimates = self.estimate if of == "layers" else self.block_estimate
        pairs = np.array([(value, self.only[name]) for name, value in estimates.items() if name in self.only])
        if len(pairs) < 3 or (np.ptp(pairs, axis=0) == 0).any():
            return None
        # Equal values share the mean of their ranks.
        ranks = [(column[:, None] > column).sum(1) + (column[:, None] == column).sum(1) / 2 for column in pairs.T]
        return float(np.corrcoef(ranks)[0, 1])

    def table(self) -> Table:
        def known(value: float | None) -> str:
            return "–" if value is None else f"{value:#.3g}"

        worst = sorted(self.estimate, key=self.estimate.__getitem__, reverse=True)[:LISTED]
        rows = [
            (name, *map(known, (self.estimate[name], self.only.get(name), self.all_but.get(name)))) for name in worst
        ]
        notes = [f"The layers of {self.variant} that matter most, by KL on {self.protocol}."]
        notes += routing_notes(self.expert_tokens)
        if self.whole is not None:
            notes.append(f"With every layer quantized, KL is {self.whole:.4f}.")
        for kind in ("layers", "blocks"):
            if (agreement := self.agreement(kind)) is not None:
                notes.append(f"Over the measured {kind}, the estimate's rank correlation is {agreement:.2f}.")
        return Table(("layer", "estimate", "only this", "all but this"), rows, [*notes, *self.notices])

    def records(self) -> Records:
        estimates = {**self.estimate, **self.block_estimate}
        rows = [(name, value, self.only.get(name), self.all_but.get(name)) for name, value in estimates.items()]
        header = ("layer or block", "estimate", "only", "all_but")
        if counts := self.expert_tokens:
            return [(*header, "expert_tokens"), *((*row, counts.get(row[0])) for row in rows)]
        return [header, *rows]

    def figure(self, *, layer: str | None = None) -> Figure:
        sheet, hue = Sheet([map_height(self.blocks), 200], [66]), colour(self.colour)
        top = math.log10(max(*self.estimate.values(), 1e-12))
        shades = {name: math.log10(max(kl, 10 ** (top - DECADES))) for name, kl in self.estimate.items()}
        hovers = {
            name: f"estimated {kl:.2e}" + (f", measured {self.only[name]:.2e}" if name in self.only else "")
            for name, kl in self.estimate.items()
        }
        hovers = {name: words + tokens_in_words(name, self.expert_tokens) for name, words in hovers.items()}
        title = f"<b>{label(self.variant)}</b>: estimated KL with only this layer quantized"
        add_map(sheet, title, self.blocks, shades, hovers, variant=self.variant, selected=layer)

        estimates, whole = self.block_estimate, self.whole or 0
        measured = {index: name for index, name in enumerate(estimates) if name in self.only}
        places, names, hover = list(measured), measured.values(), "block %{x}: %{y:.2e}"
        bars = {"marker": {"color": hue, "opacity": 0.45}, "hovertemplate": f"{hover}<extra></extra>"}
        saved = [whole - self.all_but[name] for name in names]
        by_block = [
            go.Bar(y=list(estimates.values()), name="estimate", **bars),
            dots(places, [self.only[name] for name in names], hover, hue, 7, name="only this quantized"),
            dots(places, saved, hover, NEUTRAL, 7, "diamond-open", name="saved by restoring it"),
        ]
        axis = {**block_axis(self.blocks), "title": "block", "dtick": max(1, len(self.blocks) // 15)}
        sheet.chart(
            "<b>KL by block</b>",
            by_block,
            row=1,
            span=(0, 0.6 if self.only else 1),
            x=axis,
            y={"exponentformat": "none"},
        )
        if self.only:
            _agreement(sheet, self)
        powers = range(math.ceil(top - DECADES), math.floor(top) + 1)
        scale = colour_axis(sheet, 1, tickvals=list(powers), ticktext=[f"10<sup>{power}</sup>" for power in powers])
        return sheet.figure(showlegend=True, coloraxis=scale)


@measure("Sensitivity", order=5, extent=lambda found: len(found.only), reused=True)
def sensitivity(
    study: "Study",
    variant: "Variant | str | None" = None,
    *,
    measure: str | Sequence[str] | None = None,
    text: Any = None,
    windows: int = 2,
    seq_len: int | None = None,
    progress: OnProgress = BAR,
) -> Sensitivity:
    """Every layer's share of the KL, estimated from one backward pass.

    measure: "blocks", "layers" or layer patterns, for which KL is also measured, with only each quantized and
    with all but each. What was found for this variant and text before is kept. It selects the variant.
    """
    units, name, selected = units_of(measure, study.structure), study.variant_name(variant), study.selection.variant
    sample = make_evaluation(text, study.original, study.original.window_length(256, seq_len), None, windows)
    sample = study.with_overlap_notices(sample, [study.variants[name]])
    warn(sample.notices)
    earlier = [found for _, found in study.earlier("sensitivity", [name]) if found.protocol == sample.protocol]
    with explaining_memory_errors("Lower seq_len."):
        result = earlier[-1] if earlier else _estimated(study, name, sample, progress)
        if study.selection.variant == selected:  # else a click has chosen another meanwhile
            study.chosen_selection = replace(study.chosen_selection, variant=name)
        if units:
            study.keep(MEASURES["sensitivity"], result)  # the estimate can be shown while the rest is measured
        return _measured(study, result, sample, units, progress)


def swappable(variant: LoadedModel, name: str, structure: Structure) -> Bases:
    """The variant's bases, once it is known that each of its layers can change places with the original's."""
    for layer in structure.viewed_layers.values():
        counterpart(variant.model, layer, name)
    return bases_of(variant, name)


def units_of(measure: Any, structure: Structure) -> dict[str, list[str]]:
    """The layers in each thing to be measured, by its name, in the model's order."""
    if measure is None:
        return {}
    if measure == "blocks":
        return {block.path: [la.name for la in block.all_layers] for block in structure.blocks}
    patterns = measure if isinstance(measure, list | tuple) else ["*" if measure == "layers" else measure]
    for pattern in map(checked_pattern, patterns):
        if not any(matches(pattern, name) for name in structure.viewed_layers):
            known = ["blocks", "layers", *structure.viewed_layers]
            raise SettingError(f"measure cannot be {pattern!r}, which matches no layer.", choices(pattern, known))
    return {name: [name] for name in structure.viewed_layers if any(matches(pattern, name) for pattern in patterns)}


def _estimated(study: "Study", name: str, text: Evaluation, report: OnProgress) -> Sensitivity:
    variant, structure, colour = study.variants[name].loaded, study.structure, study.colours[name]
    bases, windows = swappable(variant, name, structure), [window.ids for window in text.windows]
    paths = [block.path for block in structure.blocks]
    sensitivities = estimate_sensitivity(
        study.model, variant.model, bases, structure.viewed_layers, windows, report, blocks=paths
    )
    by_layer, by_block = ({key: sensitivities[key] for key in keys} for keys in (structure.viewed_layers, paths))
    counts = expert_tokens(study.model, structure, windows) or None
    return Sensitivity(
        name, colour, structure.layout, by_layer, by_block, {}, {}, None, text.protocol, text.notices, counts
    )


def _measured(
    study: "Study", so_far: Sensitivity, text: Evaluation, units: Mapping[str, Sequence[str]], report: OnProgress
) -> Sensitivity:
    """`so_far` with these units measured too."""
    units = {unit: layers for unit, layers in units.items() if unit not in so_far.only}
    if not units:
        return so_far
    report(Progress("Swapping layers", 0, len(units), "trials"))
    name, original, structure = so_far.variant, study.model, study.structure
    variant = study.variants[name].loaded
    bases = bases_of(variant, name)
    judge = Judge(original, [window.ids for window in text.windows], slice(None))
    rounded = [{layer: bases.in_original_terms(layer, variant.model) for layer in each} for each in units.values()]
    restored = [{layer: bases.in_variant_terms(layer, original) for layer in each} for each in units.values()]
    only = run_trials(name, original, structure, judge, rounded)
    all_but = run_trials(name, variant.model, structure, judge, [{}, *restored])
    result = replace(so_far, whole=next(all_but))
    for done, (unit, alone, without) in enumerate(zip(units, only, all_but, strict=True), 1):
        result = replace(result, only={**result.only, unit: alone}, all_but={**result.all_but, unit: without})
        report(Progress("Swapping layers", done, len(units), "trials", result))
    return result


def _agreement(sheet: Sheet, result: Sensitivity) -> None:
    traces, words, values = [], [], []
    for kind, estimates, style in (
        ("layers", result.estimate, {"color": ACCENT, "size": 6, "opacity": 0.75}),
        ("blocks", result.block_estimate, {"color": colour(result.colour), "size": 7, "symbol": "square"}),
    ):
        names = [name for name in estimates if result.only.get(name, 0) > 0 and estimates[name] > 0]
        x, y = [estimates[name] for name in names], [result.only[name] for name in names]
        hover = {"text": [*map(label, names)], "hovertemplate": "%{text}<extra></extra>"}
        traces.append(go.Scatter(x=x, y=y, name=kind, mode="markers", marker=style, **hover))
        values += x + y
        if (agreement := result.agreement(kind)) is not None:
            words.append(f"{agreement:.2f} for {kind}")
    ends = [min(values, default=1) / 2, 2 * max(values, default=1)]
    diagonal = curve(ends, ends, None, {"color": FAINT, "width": 1}, showlegend=False)
    title = f"<b>Rank correlation</b>: {', '.join(words)}" if words else "<b>Measured against estimated</b>"
    sheet.chart(
        title,
        [diagonal, *traces],
        row=1,
        span=(0.7, 1),
        x={"title": "estimated", **_LOG},
        y={"title": "measured", **_LOG},
    )
