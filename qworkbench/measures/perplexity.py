"""Perplexity, KL from the original and top-1 agreement, all from one pass of each model."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from qworkbench.core.csv_files import Records
from qworkbench.core.display import ORIGINAL, ByVariant, Plotted, Table
from qworkbench.core.errors import SettingError, warn, whole_number
from qworkbench.core.progress import OnProgress, Progress
from qworkbench.core.record import stored
from qworkbench.data.evaluation import Evaluation, Protocol, make_evaluation
from qworkbench.data.overlap import OVERLAPS
from qworkbench.hardware.devices import explaining_memory_errors, is_out_of_memory, release_memory
from qworkbench.hardware.process_group import process_group
from qworkbench.inference.image_samples import image_evaluation
from qworkbench.measures.common.measure import BAR, measure
from qworkbench.measures.common.predictions import final_streams, has_room, window_sums, windows_at_once
from qworkbench.measures.common.statistics import standard_error, t_95
from qworkbench.measures.plots.marks import curve, dots
from qworkbench.measures.plots.theme import FAINT, Figure, Sheet, Trace, colour, label, line
from qworkbench.models.fingerprint import checksum
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.structure.catcher import BlockInputCatcher
from qworkbench.models.structure.probe import check_causal

if TYPE_CHECKING:
    from qworkbench.study import Study
    from qworkbench.study.variant import Variant


UNKNOWN_CALIBRATION = "Another tool made this model, and may have calibrated it on the text that is measured."


@dataclass(frozen=True)
class Difference:
    """One perplexity minus another, with a 95% interval (None from a single window)."""

    value: float
    interval: tuple[float, float] | None


@stored("Score")
@dataclass(frozen=True, eq=False)
class Score:
    """One model's score. The arrays hold, for each window, the tokens scored and sums over them.

    Tokens in a window are not independent, so every error bar comes from the spread between windows.
    """

    protocol: Protocol
    window_tokens: np.ndarray
    window_loss: np.ndarray
    window_kl: np.ndarray
    window_agreements: np.ndarray

    @property
    def tokens(self) -> int:
        """How many were scored."""
        return int(self.window_tokens.sum())

    @property
    def perplexity(self) -> float:
        """exp of the mean loss per token."""
        return float(np.exp(self._mean(self.window_loss)))

    @property
    def perplexity_stderr(self) -> float | None:
        """One standard error, or None from a single window."""
        error = self._stderr(self.window_loss)
        return None if error is None else self.perplexity * error

    @property
    def kl(self) -> float:
        """KL(original ‖ this model) in nats, averaged over tokens."""
        return self._mean(self.window_kl)

    @property
    def kl_stderr(self) -> float | None:
        """One standard error, or None from a single window."""
        return self._stderr(self.window_kl)

    @property
    def top1_agreement(self) -> float:
        """How often this model's most likely token is the original's."""
        return self._mean(self.window_agreements)

    @property
    def top1_stderr(self) -> float | None:
        """One standard error, or None from a single window."""
        return self._stderr(self.window_agreements)

    @property
    def running_perplexity(self) -> np.ndarray:
        """The perplexity so far, after each window."""
        return np.exp(self.window_loss.cumsum() / self.window_tokens.cumsum())

    def minus(self, other: "Score") -> Difference:
        """Paired window by window, so that how hard each window is cancels out of the interval."""
        if self.protocol != other.protocol:
            raise SettingError(
                f"These scores cannot be compared. One is from {self.protocol}; the other from {other.protocol}.",
                "Measure both models in one call.",
            )
        gaps = self.window_loss - other.window_loss
        gap, error = self._mean(gaps), self._stderr(gaps)
        if error is None:
            return Difference(self.perplexity - other.perplexity, None)
        reach = t_95(len(gaps) - 1) * error
        low, high = other.perplexity * np.expm1([gap - reach, gap + reach])
        return Difference(self.perplexity - other.perplexity, (float(low), float(high)))

    def _mean(self, sums: np.ndarray) -> float:
        return float(sums.sum() / self.tokens)

    def _stderr(self, sums: np.ndarray) -> float | None:
        return standard_error(sums, self.window_tokens)


def _with_error(value: float, error: float | None, style: str) -> str:
    return f"{value:{style}}" if error is None else f"{value:{style}} ± {error:{style}}"


@stored("Scores")
@dataclass(frozen=True, repr=False, eq=False)
class Scores(Plotted, ByVariant[Score]):
    """A `Score` for "original" and for each variant."""

    protocol: Protocol
    notices: tuple[str, ...] = ()

    def difference(self, name: str) -> Difference:
        """How much higher a variant's perplexity is than the original's."""
        return self[name].minus(self[ORIGINAL])

    def table(self) -> Table:
        header = ["model", "perplexity", "difference (95% interval)", "KL", "top-1 agreement"]
        rows = [
            [name, _with_error(score.perplexity, score.perplexity_stderr, ".3f"), *self._comparison(name)]
            for name, score in self.items()
        ]
        columns = len(header) if len(self) > 1 else 2
        tokens = next(iter(self.values())).tokens
        note = f"{self.protocol}. {tokens:,} tokens scored; ± is one standard error."
        return Table(header[:columns], [row[:columns] for row in rows], [note, *self.notices])

    def records(self) -> Records:
        figures = ("perplexity", "perplexity_stderr", "kl", "kl_stderr", "top1_agreement", "top1_stderr", "tokens")
        rows = [(name, *(getattr(score, f) for f in figures), str(self.protocol)) for name, score in self.items()]
        return [("model", *figures, "protocol"), *rows]

    def _comparison(self, name: str) -> list[str]:
        if name == ORIGINAL or ORIGINAL not in self:
            return ["", "", ""]
        score, difference = self[name], self.difference(name)
        interval = " ({:+.3f} to {:+.3f})".format(*difference.interval) if difference.interval else ""
        return [
            f"{difference.value:+.3f}{interval}",
            _with_error(score.kl, score.kl_stderr, ".4f"),
            _with_error(score.top1_agreement, score.top1_stderr, ".1%"),
        ]

    def figure(self) -> Figure:
        variants = [name for name in self if name != ORIGINAL] if ORIGINAL in self else []
        protocol = self.protocol
        sheet = Sheet([240])
        curves = [
            curve(
                score.window_tokens.cumsum(),
                score.running_perplexity,
                f"{label(name)}<br>%{{y:.3f}} after %{{x:,}} tokens",
                line(self.colours[name]),
                name=label(name),
                marker={"size": 5} if len(score.window_tokens) <= 32 else None,
            )
            for name, score in self.items()
        ]
        extent = f"partial run, {protocol.windows} of {protocol.total_windows}" if protocol.partial else "all"
        sheet.chart(
            f"<b>Running perplexity</b>: {extent} windows of {protocol.seq_len} tokens",
            curves,
            span=(0, 0.62 if variants else 1),
            x={"title": f"tokens of {label(protocol.text)}", "rangemode": "tozero"},
            y={"title": "perplexity"},
        )
        if variants:
            sheet.chart(
                "<b>Difference</b>, with 95% interval",
                [_difference(self, name, row) for row, name in enumerate(variants)],
                span=(0.69, 1),
                x={
                    "title": "perplexity above the original's",
                    "rangemode": "tozero",
                    "zeroline": True,
                    "zerolinecolor": FAINT,
                    "zerolinewidth": 2,
                    "showgrid": True,
                },
                y={"visible": False, "range": (len(variants) - 0.4, -0.6), "fixedrange": True},
            )
        return sheet.figure(showlegend=True)


@measure("Perplexity and KL", order=1, reused=True)
def perplexity(
    study: "Study",
    *variants: "Variant | str",
    text: Any = None,
    images: Any = None,
    seq_len: int | None = None,
    stride: int | None = None,
    windows: int | None = None,
    batch_size: int = 1,
    protocol: str = "model",
    progress: OnProgress = BAR,
) -> Scores:
    """Perplexity, KL from the original and top-1 agreement. `windows` makes it a partial run.

    protocol: "model" starts each window with BOS if the model's own prompts have it. "papers" never adds it.
    images: in place of a text, as `calibrate` takes them. The answers to their prompts are scored.
    """
    chosen = study.chosen(variants)
    evaluation = evaluation_of(study.original, text, images, seq_len, stride, windows, protocol, study.cache, progress)
    evaluation = study.with_overlap_notices(evaluation, chosen.values())
    warn(evaluation.notices)
    scores = score_in(study, chosen, evaluation, batch_size, progress)
    caveats = [notice for notice in evaluation.notices if OVERLAPS not in notice]
    for name, variant in chosen.items():  # for its model card
        is_usual = text is None and images is None
        if study.is_held_out(evaluation, variant) and _takes_the_card(study, variant, scores[name], is_usual):
            unknown = [] if variant.recipe else [UNKNOWN_CALIBRATION]
            variant.provenance = variant.provenance.measured(scores[name], scores[ORIGINAL], caveats + unknown)
    return scores


def evaluation_of(
    original: LoadedModel,
    text: Any,
    images: Any,
    seq_len: int | None,
    stride: int | None,
    windows: int | None,
    protocol: str,
    cache: dict[Any, Any],
    report: OnProgress,
) -> Evaluation:
    """The windows of a text, or of prompts with images."""
    if images is None:
        return make_evaluation(text, original, seq_len, stride, windows, protocol)
    if text is not None or (seq_len, stride, protocol) != (None, None, "model"):
        raise SettingError("Each image is scored whole, with its own prompt.", "Give only `windows` beside images.")
    return image_evaluation(images, original, windows, cache, report)


def _takes_the_card(study: "Study", variant: "Variant", new: Score, is_usual: bool) -> bool:
    """A card's figures give way to a run as long on the same text, or to the default text, and to no other."""
    if not variant.provenance.quality:
        return True
    on_card = variant.provenance.quality["protocol"]
    if f"(hash {new.protocol.text_hash[:8]})" not in on_card:
        return is_usual
    runs = (scores for scores in study.results.tables("perplexity") if str(scores.protocol) == on_card)
    return all(scores[ORIGINAL].tokens <= new.tokens for scores in runs)


def score_in(study: "Study", names: Collection[str], text: Evaluation, batch_size: int, report: OnProgress) -> Scores:
    """Score the original and these variants, on only the windows that the study has no score of yet."""
    models = {name: loaded.model for name, loaded in study.models([ORIGINAL, *names]).items()}
    known: dict[tuple[str, int], Sequence[float]] = {}
    for name, old in study.earlier("perplexity", models):
        # Where several processes were stopped, each holds its own share of the windows, and not the first ones.
        if old.protocol.cut == text.protocol.cut and not (old.protocol.planned and process_group().size > 1):
            rows = zip(old[name].window_loss, old[name].window_kl, old[name].window_agreements, strict=True)
            known |= {(name, place): row for place, row in zip(old.protocol.places, rows, strict=True)}
    key = text.protocol.cut, checksum(study.model)
    study.cache[Scores] = {key: study.cache.get(Scores, {}).get(key, {})}  # only the last text's are kept
    return score(models, text, batch_size, study.colours, report, known, study.cache[Scores][key])


@torch.no_grad()
def score(
    models: Mapping[str, PreTrainedModel],
    text: Evaluation,
    batch_size: int,
    colours: Mapping[str, int],
    report: OnProgress,
    known: Mapping[tuple[str, int], Sequence[float]] = {},
    cache: dict[int, Tensor] | None = None,
) -> Scores:
    """The first model is the reference for KL and agreement.

    known: the sums that need not be computed, by model and by the window's place in the text.
    cache: the reference's last hidden states, by place. It is read, and filled while there is room.
    """
    batch_size = whole_number("batch_size", batch_size, 1)
    reference, places = next(iter(models)), text.protocol.places
    catchers = {name: BlockInputCatcher(model) for name, model in models.items()}
    if not cache:
        check_causal(catchers[reference])
    tokens = np.array([len(window.ids) - window.first_scored for window in text.windows])
    sums = np.zeros((len(models), 3, len(tokens)))  # loss, KL and agreements, for each model and window
    own, notices = list(process_group().share(range(len(tokens)))), list(text.notices)

    def scores_of(windows: Sequence[int]) -> Scores:
        protocol = replace(text.protocol, windows=len(windows), planned=len(tokens) * (len(windows) < len(tokens)))
        entries = {name: Score(protocol, tokens[windows], *sums[m][:, windows]) for m, name in enumerate(models)}
        return Scores(entries, {name: colours.get(name, 0) for name in models}, protocol, tuple(notices))

    def streams_of(name: str, indices: Sequence[int]) -> dict[int, Tensor]:
        kept = cache if cache and name == reference else {}
        run = [i for i in indices if places[i] not in kept]
        found = final_streams(catchers[name], [text.windows[i] for i in run], batch_size, tick) if run else []
        return {i: kept[places[i]] for i in indices if i not in run} | dict(zip(run, found, strict=True))

    def tick() -> None:
        report(Progress("Scoring", done, len(own), "windows"))

    done, at_once = 0, windows_at_once(models.values(), text.protocol.seq_len)
    tick()
    with explaining_memory_errors("Lower seq_len, or remove some variants."):
        while done < len(own):
            indices = own[done : done + max(at_once, batch_size)]
            wanted = {name: [i for i in indices if (name, places[i]) not in known] for name in models}
            wanted[reference] = sorted({i for each in wanted.values() for i in each})  # KL is from its predictions
            try:
                streams = {name: streams_of(name, each) for name, each in wanted.items()}
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error) or len(indices) == 1:
                    raise
                batch_size, at_once, streams = max(1, min(batch_size, len(indices)) // 2), len(indices) // 2, {}
            if not streams:
                release_memory()
                notices[len(text.notices) :] = [f"The device ran out of memory, so batch_size became {batch_size}."]
                continue
            for i in indices:
                ran = {name: each[i].to(models[name].device) for name, each in streams.items() if i in each}
                fresh = window_sums({name: catchers[name] for name in ran}, ran, text.windows[i]) if ran else {}
                sums[:, :, i] = [known.get((name, places[i])) or fresh[name] for name in models]
                if ran and cache is not None and places[i] not in cache and has_room(cache, ran[reference]):
                    cache[places[i]] = ran[reference].to("cpu", copy=True)
                done += 1
                report(Progress("Scoring", done, len(own), "windows", scores_of(own[:done])))
            del streams
    sums = process_group().sum(torch.from_numpy(sums)).numpy()
    return scores_of(list(range(len(tokens))))


def _difference(scores: Scores, name: str, row: int) -> Trace:
    difference = scores.difference(name)
    value = difference.value
    low, high = difference.interval or (value, value)
    hue = colour(scores.colours[name])
    return dots(
        [value],
        [row],
        "%{text}: %{x:+.3f}",
        hue,
        10,
        mode="markers+text",
        error_x={"array": [high - value], "arrayminus": [value - low], "color": hue, "width": 4},
        text=[label(name)],
        textposition="top center",
        cliponaxis=False,
        showlegend=False,
    )
