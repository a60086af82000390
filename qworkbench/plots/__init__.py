"""Result in, plotly figure out. Each kind of result has a file here and a row in `_BUILDERS`."""

import inspect
from collections.abc import Callable
from typing import Any

import plotly.graph_objects as go

from qworkbench.errors import SettingError, choices
from qworkbench.plots.activations import plot_activations
from qworkbench.plots.layer_detail import plot_layer_detail
from qworkbench.plots.layer_errors import plot_layer_errors
from qworkbench.plots.scores import plot_scores
from qworkbench.plots.speeds import plot_speeds
from qworkbench.results.calibration import Activations
from qworkbench.results.layers import LayerDetail, LayerErrors
from qworkbench.results.perplexity import Scores
from qworkbench.results.speed import Speeds

__all__ = ["plot"]

_BUILDERS: dict[type, Callable[..., go.Figure]] = {
    Activations: plot_activations,
    LayerErrors: plot_layer_errors,
    LayerDetail: plot_layer_detail,
    Scores: plot_scores,
    Speeds: plot_speeds,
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
