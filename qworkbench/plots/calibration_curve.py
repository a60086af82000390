"""A layer's error as its calibration grows, on held-out text and on the calibration itself."""

import plotly.graph_objects as go

from qworkbench.data.calibration_set import CalibrationCurve
from qworkbench.plots.theme import ACCENT, NEUTRAL, SECOND, Sheet, label

_HUES = (ACCENT, SECOND)


def plot_calibration_curve(curve: CalibrationCurve) -> go.Figure:
    sheet, traces = Sheet([260]), []
    for (text, points), hue, symbol in zip(curve.curves.items(), _HUES, ("circle", "diamond"), strict=False):
        for figure, words, dash in (("held_out", "held out", "solid"), ("seen", "on itself", "dot")):
            traces.append(
                go.Scatter(
                    x=[point.samples for point in points],
                    y=[getattr(point, figure) for point in points],
                    text=[f"{point.tokens:,}" for point in points],
                    name=f"{label(text)}: {words}",
                    mode="lines+markers",
                    line={"color": hue, "width": 2, "dash": dash},
                    marker={"size": 7, "symbol": symbol if figure == "held_out" else f"{symbol}-open"},
                    hovertemplate="%{y:.2%} after %{text} tokens<extra></extra>",
                )
            )
    counts = sorted({point.samples for points in curve.curves.values() for point in points})
    plain = {"color": NEUTRAL, "width": 1.5, "dash": "dash"}
    traces.append(
        go.Scatter(x=[counts[0], counts[-1]], y=[curve.rtn] * 2, name="no calibration", mode="lines", line=plain)
    )
    sheet.chart(
        f"<b>GPTQ's output error</b> in {label(curve.layer)}",
        traces,
        x={"title": "calibration samples", "type": "log", "tickvals": counts},
        y={"tickformat": ".1~%", "rangemode": "tozero"},
    )
    return sheet.figure(showlegend=True)
