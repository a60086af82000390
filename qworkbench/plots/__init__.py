"""Result in, plotly figure out. Each kind of result has a file here and a row in `_BUILDERS`."""

import inspect
from collections.abc import Callable
from typing import Any

import plotly.graph_objects as go

from qworkbench.core.errors import SettingError, choices
from qworkbench.data.calibration_set import Activations, CalibrationCurve
from qworkbench.plots.activations import plot_activations
from qworkbench.plots.arena import plot_partings, plot_ratings
from qworkbench.plots.budget import plot_allocation, plot_frontier
from qworkbench.plots.calibration_curve import plot_calibration_curve
from qworkbench.plots.gptq_step import plot_gptq_step
from qworkbench.plots.layer_detail import plot_layer_detail
from qworkbench.plots.layer_errors import plot_layer_errors
from qworkbench.plots.microscope import plot_microscope
from qworkbench.plots.playground import plot_group
from qworkbench.plots.scores import plot_scores
from qworkbench.plots.sensitivity import plot_sensitivity
from qworkbench.plots.speeds import plot_speeds
from qworkbench.plots.tokens import plot_blame, plot_damage, plot_repair
from qworkbench.results.arena import Partings, Ratings
from qworkbench.results.budget import Allocation, Frontier
from qworkbench.results.layers import LayerDetail, LayerErrors
from qworkbench.results.microscope import GptqStep, GroupRounding, Microscope
from qworkbench.results.perplexity import Scores
from qworkbench.results.sensitivity import Sensitivity
from qworkbench.results.speed import Speeds
from qworkbench.results.tokens import Blame, Repair, TokenDamage

__all__ = ["plot"]

_BUILDERS: dict[type, Callable[..., go.Figure]] = {
    Activations: plot_activations,
    LayerErrors: plot_layer_errors,
    LayerDetail: plot_layer_detail,
    Scores: plot_scores,
    Speeds: plot_speeds,
    GroupRounding: plot_group,
    Microscope: plot_microscope,
    GptqStep: plot_gptq_step,
    CalibrationCurve: plot_calibration_curve,
    Sensitivity: plot_sensitivity,
    TokenDamage: plot_damage,
    Blame: plot_blame,
    Repair: plot_repair,
    Allocation: plot_allocation,
    Frontier: plot_frontier,
    Ratings: plot_ratings,
    Partings: plot_partings,
}


def plot(result: object, **options: Any) -> go.Figure:
    """The figure for a result. The options are the keywords of its builder."""
    kind = type(result)
    if kind not in _BUILDERS:
        plotted = ", ".join(known.__name__ for known in _BUILDERS)
        raise SettingError(f"{kind.__name__} has no plot.", f"These have one: {plotted}.")
    known = list(inspect.signature(_BUILDERS[kind]).parameters)[1:]
    for option in options:
        if option not in known:
            remedy = choices(option, known) if known else "It takes none."
            raise SettingError(f"The plot of {kind.__name__} has no option {option!r}.", remedy)
    return _BUILDERS[kind](result, **options)
