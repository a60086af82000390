"""Quantize one layer by itself, by several methods, and judge each by the layer's output on held-out text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from qworkbench.core.csv_files import Records
from qworkbench.core.display import Plotted, Table
from qworkbench.core.errors import SettingError
from qworkbench.core.progress import OnProgress
from qworkbench.core.record import stored
from qworkbench.grids.common.qparams import min_max_qparams
from qworkbench.grids.common.scheme import Scheme
from qworkbench.measures.common.layer_inputs import (
    LayerInputs,
    layer_inputs,
    layer_recipe,
    sampled_weight,
    some_rows,
)
from qworkbench.measures.common.measure import BAR, measure
from qworkbench.measures.layer_errors import relative_error
from qworkbench.measures.plots.marks import curve, dots, named_bars, spans, stems
from qworkbench.measures.plots.theme import ACCENT, ALERT, NEUTRAL, SCALE, Figure, Sheet, Trace, go, label
from qworkbench.methods.common.problem import InputSums, LayerSolver, ScalingProblem, Statistics
from qworkbench.models.structure.blocks import Layer
from qworkbench.planning.resolve import scheme_of, solver_of
from qworkbench.recipe import Recipe

if TYPE_CHECKING:
    from qworkbench.study import Study


COMPARED_METHODS = ("rtn", "clip", "awq", "gptq")
MAP_SIZE = (32, 48)
SCALING_ROWS = 96  # channel scales are chosen on this many outputs, which is enough to rank AWQ's twenty candidates
SALIENT_SHARE, RANDOM_DRAWS = 0.01, 5
_HIDDEN = {"visible": False, "fixedrange": True}
_KEPT = {"none": "none", "random": "a random 1%", "largest weights": "largest weights", "salient": "largest inputs"}


@stored("MethodTrial")
@dataclass(frozen=True, eq=False)
class MethodTrial:
    """The maps are pooled: `weight_map` is outputs × inputs, and `output_map` outputs × held-out tokens."""

    output_error: float
    weight_error: float
    weight_map: np.ndarray
    output_map: np.ndarray


@stored("Microscope")
@dataclass(frozen=True, repr=False, eq=False)
class Microscope(Plotted):
    """One layer of the original, quantized by itself. `trials` are by method, on `rows` of its outputs.

    weights: a pooled map of their sizes. activation: each input channel's. spectrum: the Hessian's eigenvalues.
    salient: the 1% of channels with the largest inputs.
    protection: the output error of plain rounding if 1% of channels stay exact, by how they are chosen.
    """

    layer: str
    shape: tuple[int, int]
    rows: int
    scheme: Scheme
    weights: np.ndarray
    activation: np.ndarray
    spectrum: np.ndarray
    trials: Mapping[str, MethodTrial]
    salient: tuple[int, ...]
    protection: Mapping[str, float]
    calibration_tokens: int
    held_out_tokens: int
    notices: tuple[str, ...] = ()

    @property
    def protocol(self) -> str:
        """What results must share to be compared: the layer, its scheme and the methods."""
        return f"{self.layer} at {self.scheme.describe()}: {', '.join(self.trials)}"

    def table(self) -> Table:
        rows = [(name, f"{t.output_error:.2%}", f"{t.weight_error:.2%}") for name, t in self.trials.items()]
        kept = [(name, error) for name, error in self.protection.items() if name != "none"]
        rows += [(f"rtn, keeping 1% of channels: {name}", f"{error:.2%}", "") for name, error in kept]
        part = "" if self.rows == self.shape[0] else f" {self.rows} of its {self.shape[0]} outputs are used."
        note = (
            f"{self.layer} at {self.scheme.describe()}, solved on {self.calibration_tokens:,} calibration tokens "
            f"and judged on {self.held_out_tokens:,} held-out ones.{part}"
        )
        return Table(("method", "output error", "weight error"), rows, [note, *self.notices])

    def records(self) -> Records:
        rows = [(name, trial.output_error, trial.weight_error) for name, trial in self.trials.items()]
        kept = [(f"rtn keeping {name}", error, None) for name, error in self.protection.items()]
        return [("method", "output_error", "weight_error"), *rows, *kept]

    def figure(self) -> Figure:
        sheet = Sheet([26 * max(4, len(self.trials)), 120, 100, 100], [48, 78, 38])
        thirds = spans(3, gap=0.06)
        sheet.chart(
            "<b>Weights</b>: outputs by inputs",
            [_map(self.weights, ".3g", colorscale=SCALE, showscale=False)],
            row=1,
            span=thirds[0],
            x={"title": "{} × {}, pooled".format(*self.shape), "showticklabels": False, "showline": False},
            y=_HIDDEN,
        )
        salient = list(self.salient)
        marks = dots(salient, self.activation[salient], None, ALERT, 6)
        sheet.chart(
            "<b>Inputs</b>: the top 1% marked",
            [stems(self.activation, NEUTRAL), marks],
            row=1,
            span=thirds[1],
            x={"title": "channel"},
        )
        spectrum = np.maximum(self.spectrum, 1e-8 * self.spectrum[0])
        sheet.chart(
            "<b>Hessian spectrum</b>",
            [curve(None, spectrum, "%{y:.3g}", {"color": ACCENT, "width": 2})],
            row=1,
            span=thirds[2],
            x={"title": "direction, strongest first"},
            y={"type": "log", "exponentformat": "power", "dtick": 2},
        )

        scales: dict[str, Any] = {}
        for row, axis, what in ((2, "coloraxis", "weight"), (3, "coloraxis2", "output")):
            maps = [getattr(trial, f"{what}_map") for trial in self.trials.values()]
            for name, values, span in zip(self.trials, maps, spans(len(maps), gap=0.015), strict=True):
                title = f"<b>{label(name)}</b>: {what} error"
                sheet.chart(title, [_map(values, ".1%", coloraxis=axis)], row=row, span=span, x=_HIDDEN, y=_HIDDEN)
            bottom, top = sheet.rows[row]
            bar = {"y": top, "yanchor": "top", "len": top - bottom, "ypad": 0, "x": 1.005, "thickness": 10}
            bar |= {"outlinewidth": 0, "tickformat": ".1~%", "nticks": 4}
            scales[axis] = {
                "colorscale": SCALE,
                "cmin": 0,
                "cmax": float(np.quantile(maps, 0.995)) or 1,
                "colorbar": bar,
            }

        errors = {name: trial.output_error for name, trial in self.trials.items()}
        kept = {_KEPT[name]: error for name, error in self.protection.items()}
        most = max(*errors.values(), *kept.values())
        _bars(sheet, "<b>Output error</b> on held-out text", errors, (0.05, 0.44), most)
        _bars(sheet, "<b>rtn</b>, with these channels kept exact", kept, (0.61, 1), most)
        return sheet.figure(showlegend=False, bottom=10, **scales)


@measure("One layer", order=15, calibrated=True, live=True, exact=True)
def microscope(
    study: "Study",
    layer: str | None = None,
    *,
    methods: str | Sequence[str] = COMPARED_METHODS,
    grid: str = "int",
    bits: int | None = None,
    group_size: int | str = "auto",
    symmetric: bool = True,
    progress: OnProgress = BAR,
) -> Microscope:
    """One layer's weights, inputs and Hessian, and its error under each method. Its inputs are read once."""
    chosen = study.layer(layer)
    names: Any = methods if isinstance(methods, list | tuple) else [methods]
    if not names:
        raise SettingError("There is no method to try.", "Name one, such as 'gptq'.")
    recipes = [layer_recipe(study.structure, chosen, name, bits, group_size, symmetric, grid) for name in names]
    W, inputs = sampled_weight(study.model, chosen), layer_inputs(study, chosen, progress)
    return examine(chosen, W, inputs, recipes, study.original.stored_dtype)


@torch.no_grad()
def examine(layer: Layer, W: Tensor, inputs: LayerInputs, recipes: Sequence[Recipe], dtype: torch.dtype) -> Microscope:
    X, trials, notices = inputs.held_out, {}, []
    expected = X @ W.T
    sizes = expected.square().mean(1, keepdim=True).sqrt().clamp(min=1e-30)
    for recipe in recipes:
        solver = solver_of(recipe, dtype)
        errors = _rounded(layer, W, inputs, solver, scheme_of(recipe, layer)) - W
        wrong = X @ errors.T
        trials[recipe.method] = MethodTrial(
            output_error=relative_error(expected + wrong, expected),
            weight_error=float(errors.norm() / W.norm().clamp(min=1e-30)),
            weight_map=_pooled(errors / W.square().mean().sqrt().clamp(min=1e-30)),
            output_map=_pooled((wrong / sizes).T),
        )
        notices += solver.notices
    scheme = scheme_of(next((recipe for recipe in recipes if not recipe.stack.having("fits_zeros")), recipes[0]), layer)
    activation = (inputs.H.diagonal() / inputs.tokens).sqrt()
    salient = inputs.magnitudes.topk(max(1, round(SALIENT_SHARE * layer.inputs))).indices
    plain = min_max_qparams(W, replace(scheme, float_zeros=False), dtype)
    return Microscope(
        layer=layer.name,
        shape=(layer.outputs, layer.inputs),
        rows=len(W),
        scheme=scheme,
        weights=_pooled(W),
        activation=activation.cpu().numpy(),
        spectrum=inputs.spectrum.numpy(),
        trials=trials,
        salient=tuple(salient.tolist()),
        protection=_protection(W, X, expected, plain.errors(W).flatten(1), salient),
        calibration_tokens=inputs.tokens,
        held_out_tokens=len(X),
        notices=tuple(notices),
    )


def _rounded(layer: Layer, W: Tensor, inputs: LayerInputs, solver: LayerSolver, scheme: Scheme) -> Tensor:
    """The weight as a job would round it. Any channel scales are divided out again."""
    H, t, part = inputs.H, W.new_ones(W.shape[1]), replace(layer, outputs=len(W))
    if scaling := solver.stack.scaling:
        sample = [(some_rows(W, SCALING_ROWS), solver.fit_of(layer, scheme))]
        found = scaling.scales(
            ScalingProblem(layer.name, sample, lambda: InputSums(inputs.magnitudes, inputs.peaks, inputs.H))
        )
        t = t if found is None else found
        H = H / t / t[:, None]
    statistics = Statistics(H) if solver.stack.needs_hessian else None
    return solver.solve({part: W * t}, {part.name: scheme}, statistics)[part].dequantize() / t


def _protection(W: Tensor, X: Tensor, expected: Tensor, errors: Tensor, salient: Tensor) -> dict[str, float]:
    """Take the `errors` of plain rounding, but keep a few input channels exact. AWQ starts from this experiment."""
    wrong, count = X @ errors.T, len(salient)

    def keeping(channels: Tensor) -> float:
        return relative_error(expected + wrong - X[:, channels] @ errors[:, channels].T, expected)

    generator = torch.Generator().manual_seed(0)
    draws = [torch.randperm(W.shape[1], generator=generator)[:count].to(W.device) for _ in range(RANDOM_DRAWS)]
    return {
        "none": relative_error(expected + wrong, expected),
        "random": sum(map(keeping, draws)) / len(draws),
        "largest weights": keeping(W.norm(dim=0).topk(count).indices),
        "salient": keeping(salient),
    }


def _pooled(matrix: Tensor) -> np.ndarray:
    """The root mean square in each cell of a small map."""
    size = [min(pair) for pair in zip(matrix.shape, MAP_SIZE, strict=True)]
    return F.adaptive_avg_pool2d(matrix.square().cpu()[None], (size[0], size[1]))[0].sqrt().numpy()


def _map(values: np.ndarray, digits: str, **style: Any) -> Trace:
    return go.Heatmap(z=values[::-1], hovertemplate=f"%{{z:{digits}}}<extra></extra>", **style)


def _bars(sheet: Sheet, title: str, errors: Mapping[str, float], span: tuple[float, float], most: float) -> None:
    hues = [ACCENT if error == min(errors.values()) else NEUTRAL for error in errors.values()]
    named_bars(sheet, title, errors, hues, ".2%", span=span, most=most)
