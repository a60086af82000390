"""One layer: what it is made of, then each method's errors on shared scales, then the methods ranked."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import plotly.graph_objects as go

from qworkbench.plots.marks import named_bars, spans, stems
from qworkbench.plots.theme import ACCENT, ALERT, NEUTRAL, SCALE, Sheet, label
from qworkbench.results.microscope import Microscope

_HIDDEN = {"visible": False, "fixedrange": True}
_KEPT = {"none": "none", "random": "a random 1%", "largest weights": "largest weights", "salient": "largest inputs"}


def plot_microscope(layer: Microscope) -> go.Figure:
    sheet = Sheet([120, 100, 100, 26 * max(4, len(layer.trials))], [78, 38, 48])
    thirds = spans(3, gap=0.06)
    sheet.chart(
        "<b>Weights</b>: outputs by inputs",
        [_map(layer.weights, ".3g", colorscale=SCALE, showscale=False)],
        span=thirds[0],
        x={"title": "{} × {}, pooled".format(*layer.shape), "showticklabels": False, "showline": False},
        y=_HIDDEN,
    )
    salient = list(layer.salient)
    marks = go.Scatter(
        x=salient, y=layer.activation[salient], mode="markers", marker={"color": ALERT, "size": 6}, hoverinfo="skip"
    )
    sheet.chart(
        "<b>Inputs</b>: the top 1% marked",
        [stems(layer.activation, NEUTRAL), marks],
        span=thirds[1],
        x={"title": "channel"},
    )
    spectrum = np.maximum(layer.spectrum, 1e-8 * layer.spectrum[0])
    sheet.chart(
        "<b>Hessian spectrum</b>",
        [
            go.Scatter(
                y=spectrum, mode="lines", line={"color": ACCENT, "width": 2}, hovertemplate="%{y:.3g}<extra></extra>"
            )
        ],
        span=thirds[2],
        x={"title": "direction, strongest first"},
        y={"type": "log", "exponentformat": "power", "dtick": 2},
    )

    scales = {}
    for row, axis, what in ((1, "coloraxis", "weight"), (2, "coloraxis2", "output")):
        maps = [getattr(trial, f"{what}_map") for trial in layer.trials.values()]
        for name, values, span in zip(layer.trials, maps, spans(len(maps), gap=0.015), strict=True):
            title = f"<b>{label(name)}</b>: {what} error"
            sheet.chart(title, [_map(values, ".1%", coloraxis=axis)], row=row, span=span, x=_HIDDEN, y=_HIDDEN)
        bottom, top = sheet.rows[row]
        bar = {"y": top, "yanchor": "top", "len": top - bottom, "ypad": 0, "x": 1.005, "thickness": 10}
        bar |= {"outlinewidth": 0, "tickformat": ".1~%", "nticks": 4}
        scales[axis] = {"colorscale": SCALE, "cmin": 0, "cmax": float(np.quantile(maps, 0.995)) or 1, "colorbar": bar}

    errors = {name: trial.output_error for name, trial in layer.trials.items()}
    kept = {_KEPT[name]: error for name, error in layer.protection.items()}
    most = max(*errors.values(), *kept.values())
    _bars(sheet, "<b>Output error</b> on held-out text", errors, (0.05, 0.44), most)
    _bars(sheet, "<b>rtn</b>, with these channels kept exact", kept, (0.61, 1), most)
    return sheet.figure(showlegend=False, margin={"l": 10, "r": 10, "t": 34, "b": 10}, **scales)


def _map(values: np.ndarray, digits: str, **style: Any) -> go.Heatmap:
    return go.Heatmap(z=values[::-1], hovertemplate=f"%{{z:{digits}}}<extra></extra>", **style)


def _bars(sheet: Sheet, title: str, errors: Mapping[str, float], span: tuple[float, float], most: float) -> None:
    hues = [ACCENT if error == min(errors.values()) else NEUTRAL for error in errors.values()]
    named_bars(sheet, title, errors, hues, ".2%", row=3, span=span, most=most)
