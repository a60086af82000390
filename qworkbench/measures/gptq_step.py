"""GPTQ under way: the columns that are rounded, how far their errors have pushed the rest, and what that saves."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch

from qworkbench.core.csv_files import Records
from qworkbench.core.display import Plotted, Table
from qworkbench.core.errors import whole_number
from qworkbench.core.progress import OnProgress
from qworkbench.core.record import stored
from qworkbench.grids.common.qparams import min_max_qparams
from qworkbench.grids.common.scheme import Scheme
from qworkbench.measures.common.layer_inputs import (
    layer_inputs,
    layer_recipe,
    sampled_weight,
    some_rows,
)
from qworkbench.measures.common.measure import BAR, measure
from qworkbench.measures.plots.block_map import colour_axis
from qworkbench.measures.plots.marks import curve, dots, segments
from qworkbench.measures.plots.theme import ACCENT, ALERT, DIVERGING, NEUTRAL, SECOND, Figure, Sheet, go
from qworkbench.methods.common.hessian import factor
from qworkbench.methods.gptq import gptq
from qworkbench.planning.resolve import scheme_of

if TYPE_CHECKING:
    from qworkbench.study import Study


STEP_ROWS, STEP_COLUMNS = 24, 64


@stored("GptqStep")
@dataclass(frozen=True, repr=False, eq=False)
class GptqStep(Plotted):
    """A few outputs of a layer once GPTQ has rounded `done` columns, largest inputs first.

    before, now: the weights in steps of their grid, from the solver's column `start` on. `channels` names those.
    gptq_error, rtn_error: the output error on calibration after each column, with later ones making up or not.
    """

    layer: str
    scheme: Scheme
    done: int
    start: int
    channels: np.ndarray
    before: np.ndarray
    now: np.ndarray
    gptq_error: np.ndarray
    rtn_error: np.ndarray

    @property
    def protocol(self) -> str:
        """What results must share to be compared: the layer, its scheme and the columns done."""
        return f"{self.layer} at {self.scheme.describe()}, after {self.done} columns"

    def table(self) -> Table:
        errors = (f"{own[self.done - 1] if self.done else 0:.2%}" for own in (self.gptq_error, self.rtn_error))
        rows = [
            ("layer", f"{self.layer} at {self.scheme.describe()}"),
            ("columns rounded", f"{self.done:,} of {len(self.gptq_error):,}"),
            *zip(("output error so far", "if nothing made up for it"), errors, strict=True),
        ]
        return Table(
            (), rows, ["These errors are on the calibration that GPTQ fits. `microscope` judges on held-out text."]
        )

    def records(self) -> Records:
        errors = zip(self.gptq_error.tolist(), self.rtn_error.tolist(), strict=True)
        return [("columns", "gptq_error", "rtn_error"), *((done, *pair) for done, pair in enumerate(errors, 1))]

    def figure(self) -> Figure:
        sheet = Sheet([170, 190], [78])
        columns = self.start + 1 + np.arange(len(self.channels))
        moves = go.Heatmap(
            z=self.now - self.before,
            x=columns,
            coloraxis="coloraxis",
            xgap=1,
            ygap=1,
            hovertemplate="column %{x}: moved %{z:+.2f} steps<extra></extra>",
        )
        axis = {
            "title": "column, in the order of solving",
            "range": (columns[0] - 0.5, columns[-1] + 0.5),
            "fixedrange": True,
        }
        places = [
            sheet.chart(
                "<b>How far each weight has moved</b>: rounded on the left of the line, and pushed on its right",
                [moves],
                x=axis,
                y={"title": "output", "showticklabels": False, "showgrid": False, "autorange": "reversed"},
            )
        ]

        before, now, rounded = self.before[0], self.now[0], columns <= self.done
        hover = "column %{x}: %{y:.2f}"
        levels = {"dtick": 1} if self.scheme.bits <= 4 else {}
        places.append(
            sheet.chart(
                "<b>The first output's weights</b>",
                [
                    segments([[(x, a), (x, b)] for x, a, b in zip(columns, before, now, strict=True)], NEUTRAL),
                    dots(columns, before, hover, NEUTRAL, 6, "circle-open", name="original"),
                    dots(columns[rounded], now[rounded], hover, ACCENT, 7, "square", name="rounded"),
                    dots(columns[~rounded], now[~rounded], hover, SECOND, 6, name="pushed"),
                ],
                row=1,
                span=(0, 0.6),
                x=axis,
                y={"title": "steps of the grid", **levels},
            )
        )
        curves = [
            curve(None, errors, "%{y:.2%}", style, x0=1, name=name)
            for name, errors, style in (
                ("rounding to nearest", self.rtn_error, {"color": NEUTRAL, "width": 2, "dash": "dot"}),
                ("GPTQ", self.gptq_error, {"color": ACCENT, "width": 2}),
            )
        ]
        y = {"tickformat": ".1~%", "rangemode": "tozero"}
        places.append(
            sheet.chart(
                "<b>Output error</b> on the calibration",
                curves,
                row=1,
                span=(0.68, 1),
                x={"title": "columns rounded"},
                y=y,
            )
        )
        for place in places:
            line = {
                "x0": self.done + 0.5,
                "x1": self.done + 0.5,
                "y0": 0,
                "y1": 1,
                "line": {"color": ALERT, "width": 2},
            }
            sheet.layout["shapes"].append(
                {"type": "line", "xref": place["xref"], "yref": f"{place['yref']} domain", **line}
            )
        scale = colour_axis(sheet, 1, title={"text": "steps", "side": "right"}) | {
            "colorscale": DIVERGING,
            "cmin": -0.6,
            "cmax": 0.6,
        }
        return sheet.figure(showlegend=True, coloraxis=scale)


@measure("GPTQ, column by column", order=16, calibrated=True, live=True, exact=True)
@torch.no_grad()
def gptq_step(
    study: "Study",
    layer: str | None = None,
    *,
    columns: int = 1,
    bits: int = 4,
    group_size: int | str = "auto",
    progress: OnProgress = BAR,
) -> GptqStep:
    """A few of a layer's outputs once GPTQ has rounded so many columns, and pushed their error onto the rest."""
    chosen = study.layer(layer)
    recipe = layer_recipe(study.structure, chosen, "gptq", bits, group_size, True)
    whole_number("columns", columns, 0, chosen.inputs)
    W, inputs = sampled_weight(study.model, chosen), layer_inputs(study, chosen, progress)
    dtype = study.original.stored_dtype
    # Our solver only ever aims one column, so the state of the others is worked out from its result. With E the final
    # errors in its order, column k's own slip is (E R)_k, and the paper's update moves the rest by that times R⁻¹_k.
    scheme = scheme_of(recipe, chosen)
    W, factored = some_rows(W, STEP_ROWS), factor(inputs.H, recipe.damping, dim=scheme.kind.dim)
    order, R, qparams = factored.order, factored.R, min_max_qparams(W, scheme, dtype)
    slips = (W - gptq(W, factored, qparams).dequantize())[:, order] @ R
    so_far = slips * (torch.arange(chosen.inputs, device=W.device) < columns)
    moves = -torch.linalg.solve_triangular(R, so_far, upper=True, left=False)

    # What rounding the first j columns to nearest costs, if nothing makes up for it.
    plain, H = qparams.errors(W).flatten(1)[:, order], inputs.H[order][:, order]
    uncorrected = (plain * (2 * plain @ H.triu(1) + plain * H.diagonal())).sum(0).cumsum(0).clamp(min=0)
    signal = ((W @ inputs.H) * W).sum().clamp(min=1e-30)
    start = max(0, min(columns - STEP_COLUMNS // 4, chosen.inputs - STEP_COLUMNS))
    window = slice(start, start + STEP_COLUMNS)
    steps = qparams.sizes.repeat_interleave(chosen.inputs // qparams.sizes.shape[1], 1)[:, order]
    return GptqStep(
        layer=chosen.name,
        scheme=scheme,
        done=int(columns),
        start=start,
        channels=order[window].cpu().numpy(),
        before=(W[:, order] / steps)[:, window].cpu().numpy(),
        now=((W[:, order] + moves) / steps)[:, window].cpu().numpy(),
        gptq_error=(slips.square().sum(0).cumsum(0) / signal).sqrt().cpu().numpy(),
        rtn_error=(uncorrected / signal).sqrt().cpu().numpy(),
    )
