"""Is there enough calibration? Solve one layer on more and more of it, and watch its error on held-out text."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING, Any

import torch

from qworkbench.core.csv_files import Records
from qworkbench.core.display import Plotted, Table
from qworkbench.core.progress import OnProgress, Progress
from qworkbench.core.record import stored
from qworkbench.data.calibration import make_calibration
from qworkbench.grids.common.qparams import min_max_qparams
from qworkbench.grids.common.scheme import Scheme
from qworkbench.measures.common.layer_inputs import check_used, inputs_of, layer_recipe, sampled_weight
from qworkbench.measures.common.measure import BAR, measure
from qworkbench.measures.layer_errors import relative_error
from qworkbench.measures.plots.marks import curve
from qworkbench.measures.plots.theme import ACCENT, NEUTRAL, SECOND, Figure, Sheet, go, label
from qworkbench.methods.common.hessian import HessianSum, factor
from qworkbench.methods.gptq import gptq
from qworkbench.planning.resolve import scheme_of

if TYPE_CHECKING:
    from qworkbench.study import Study


SEEN_TOKENS = 1024
_HUES = (ACCENT, SECOND)


@stored("CurvePoint")
@dataclass(frozen=True)
class CurvePoint:
    """A layer's relative output error after solving on so much: on held-out text, and on the calibration itself."""

    samples: int
    tokens: int
    held_out: float
    seen: float


@stored("CalibrationCurve")
@dataclass(frozen=True, repr=False, eq=False)
class CalibrationCurve(Plotted):
    """GPTQ on one layer. `curves` are by calibration text, and `rtn` is the held-out error with no calibration."""

    layer: str
    scheme: Scheme
    curves: Mapping[str, tuple[CurvePoint, ...]]
    rtn: float
    held_out_text: str
    notices: tuple[str, ...] = ()

    def table(self) -> Table:
        rows = []
        for text, (*earlier, last) in self.curves.items():
            gain = f"{1 - last.held_out / earlier[-1].held_out:.1%}" if earlier and earlier[-1].held_out else ""
            rows.append((text, f"{last.tokens:,}", f"{last.held_out:.2%}", f"{last.seen:.2%}", gain))
        note = (
            f"{self.layer} at {self.scheme.describe()}, on {self.held_out_text}. Plain rounding gives {self.rtn:.2%}."
        )
        header = ("calibration", "tokens", "held-out error", "error on itself", "gain from the last doubling")
        return Table(header, rows, [note, *self.notices])

    def records(self) -> Records:
        rows = [(text, *astuple(point)) for text, points in self.curves.items() for point in points]
        return [("calibration", "samples", "tokens", "held_out_error", "seen_error"), *rows]

    def figure(self) -> Figure:
        sheet, traces = Sheet([260]), []
        for (text, points), hue, symbol in zip(self.curves.items(), _HUES, ("circle", "diamond"), strict=False):
            for figure, words, dash in (("held_out", "held out", "solid"), ("seen", "on itself", "dot")):
                traces.append(
                    curve(
                        [point.samples for point in points],
                        [getattr(point, figure) for point in points],
                        "%{y:.2%} after %{text} tokens",
                        {"color": hue, "width": 2, "dash": dash},
                        text=[f"{point.tokens:,}" for point in points],
                        name=f"{label(text)}: {words}",
                        marker={"size": 7, "symbol": symbol if figure == "held_out" else f"{symbol}-open"},
                    )
                )
        counts = sorted({point.samples for points in self.curves.values() for point in points})
        plain = {"color": NEUTRAL, "width": 1.5, "dash": "dash"}
        traces.append(
            go.Scatter(x=[counts[0], counts[-1]], y=[self.rtn] * 2, name="no calibration", mode="lines", line=plain)
        )
        sheet.chart(
            f"<b>GPTQ's output error</b> in {label(self.layer)}",
            traces,
            x={"title": "calibration samples", "type": "log", "tickvals": counts},
            y={"tickformat": ".1~%", "rangemode": "tozero"},
        )
        return sheet.figure(showlegend=True)


@measure("Is the calibration enough?", order=14, calibrated=True)
@torch.no_grad()
def calibration_curve(
    study: "Study",
    layer: str | None = None,
    *,
    against: Any = None,
    bits: int = 4,
    group_size: int | str = "auto",
    progress: OnProgress = BAR,
) -> CalibrationCurve:
    """A layer's held-out error against the number of calibration samples. `against` is a second text to try."""
    chosen, own = study.layer(layer), study.calibration or study.calibrate()
    recipe, texts = layer_recipe(study.structure, chosen, "gptq", bits, group_size, True), {own.text: own}
    if against is not None:
        longest = max(2, *map(len, own.windows))
        other = make_calibration(against, study.original, chosen.inputs, len(own.windows), longest)
        texts[other.text + " (the second text)" * (other.text in texts)] = other
    model, held_out = study.model, study.held_out
    W, scheme = sampled_weight(model, chosen), scheme_of(recipe, chosen)
    unseen = torch.cat(list(inputs_of(model, chosen, [window.ids for window in held_out.windows])))
    check_used(chosen, len(unseen), "held-out text")
    qparams, curves = min_max_qparams(W, scheme, study.original.stored_dtype), {}
    total, done = sum(len(calibration.windows) for calibration in texts.values()), 0
    for name, calibration in texts.items():
        windows = _mixed(calibration.windows)
        hessian, seen, points, tokens = HessianSum(chosen.inputs, model.device), unseen[:0], [], 0
        for samples, X in enumerate(inputs_of(model, chosen, windows), 1):
            hessian.add(X)
            seen, tokens = torch.cat([seen, X])[:SEEN_TOKENS], tokens + len(X)
            if tokens and (samples.bit_count() == 1 or samples == len(windows)):
                rounded = gptq(
                    W, factor(hessian.total(), recipe.damping or 0, dim=scheme.kind.dim), qparams
                ).dequantize()
                errors = (relative_error(text @ rounded.T, text @ W.T) for text in (unseen, seen))
                points.append(CurvePoint(samples, tokens, *errors))
            done += 1
            progress(Progress("Reading", done, total, "samples"))
        check_used(chosen, tokens, "calibration")
        curves[name] = tuple(points)
    plain = relative_error(unseen @ qparams.round(W).dequantize().T, unseen @ W.T)
    notices = (*held_out.notices, *(notice for each in texts.values() for notice in each.notices))
    return CalibrationCurve(chosen.name, scheme, curves, plain, held_out.protocol.text, notices)


def _mixed(windows: Sequence[Sequence[int]]) -> list[Sequence[int]]:
    """In a fixed random order, so that the first few are not all of one article."""
    return [windows[i] for i in torch.randperm(len(windows), generator=torch.Generator().manual_seed(0)).tolist()]
