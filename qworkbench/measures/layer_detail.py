"""Open one layer: its weights against the grid, and where among its input channels the error lies."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from qworkbench.core.display import OfVariant, Table
from qworkbench.core.record import stored
from qworkbench.grids.common.scheme import Scheme
from qworkbench.layers.packed_linear import PackedLinear, effective_weight
from qworkbench.measures.common.layer_inputs import inputs_of
from qworkbench.measures.common.measure import measure
from qworkbench.measures.layer_errors import (
    bases_of,
    counterpart,
    input_basis,
    unrounded_weight,
    weight_error,
)
from qworkbench.measures.plots.marks import dots, rules, stems
from qworkbench.measures.plots.theme import NEUTRAL, Figure, Sheet, Trace, colour, go, label

if TYPE_CHECKING:
    from qworkbench.study import Study
    from qworkbench.study.variant import Variant


BINS = 160


_LEFT, _RIGHT = (0, 0.46), (0.54, 1)


@stored("LayerDetail")
@dataclass(frozen=True, repr=False, eq=False)
class LayerDetail(OfVariant):
    """One layer of one variant. `scheme` is None where the layer is held in float, and so has no grid.

    edges, counts: a histogram of the original weights. With a grid it is in steps (weight / scale), so
        that all groups share one axis, on which the grid has its `levels`. Weights and activations are as they were
        after any transform.
    group, rounded_group, group_levels: the first group's weights before and after, and its grid.
    activation: the root mean square of each input channel. It is 0 for an expert that saw no token.
    channel_error: that times the root mean square of the channel's weight errors.
    """

    layer: str
    shape: tuple[int, int]
    scheme: Scheme | None
    edges: np.ndarray
    counts: np.ndarray
    levels: np.ndarray
    group: np.ndarray
    rounded_group: np.ndarray
    group_levels: np.ndarray
    activation: np.ndarray
    channel_error: np.ndarray
    weight_error: float
    text: str
    text_hash: str

    @property
    def protocol(self) -> str:
        """What results must share to be compared: the layer and the text."""
        return f"{self.layer} on {self.text} (hash {self.text_hash[:8]})"

    def table(self) -> Table:
        rows = [
            ("layer", f"{self.layer} in {self.variant}"),
            ("shape", f"{self.shape[0]} outputs × {self.shape[1]} inputs"),
            ("grid", f"{self.scheme.bits} bits" if self.scheme else "none: the layer is held in float"),
            ("weight error", f"{self.weight_error:.1%}"),
            ("worst input channel", str(self.channel_error.argmax())),
        ]
        return Table((), rows, [f"Activations are from {self.text}."])

    def figure(self) -> Figure:
        sheet = Sheet([160, 160], [80])
        hue = colour(self.colour)
        gridded = self.scheme is not None

        bars = go.Bar(
            x=(self.edges[:-1] + self.edges[1:]) / 2,
            y=self.counts,
            marker={"color": hue, "opacity": 0.7, "line": {"width": 0}},
            showlegend=False,
            hovertemplate="%{y:,} weights near %{x:.3g}<extra></extra>",
        )
        tallest = float(self.counts.max())
        sheet.chart(
            "<b>All weights</b> against the grid" if gridded else "<b>All weights</b>: held in float, so no grid",
            [bars, rules(self.levels, 0, 1.05 * tallest, upright=True)],
            span=_LEFT,
            x={"title": "weight, in steps of its group's grid" if gridded else "weight"},
            y={"title": "weights", "showgrid": False, "range": (0, 1.05 * tallest)},
        )
        sheet.chart(
            "<b>The first group</b>, before and after",
            _group(self, hue),
            row=1,
            span=_LEFT,
            x={"title": "place in the group"},
            y={"title": "weight", "showgrid": False},
        )
        sheet.chart(
            "<b>Error</b> from each input channel",
            [stems(self.channel_error, hue)],
            span=_RIGHT,
            x={"title": "channel"},
            y={"rangemode": "tozero", "exponentformat": "none"},
        )
        sheet.chart(
            "<b>Size</b> of each input channel",
            [stems(self.activation, NEUTRAL)],
            row=1,
            span=_RIGHT,
            x={"title": "channel", "matches": "x3"},
            y={"rangemode": "tozero", "exponentformat": "none"},
        )
        return sheet.figure(bargap=0)


@measure("One layer of a variant", order=4, exact=True)
@torch.no_grad()
def layer_detail(study: "Study", variant: "Variant | str", layer: str, *, text: Any = None) -> LayerDetail:
    """One layer's weights against its grid, and its error in each input channel."""
    name, chosen, sample = study.name_of(variant), study.layer(layer), study.sample(text)
    loaded = study.variants[name].loaded
    module, bases = counterpart(loaded.model, chosen, name), bases_of(loaded, name)
    W, rounded = unrounded_weight(study.model, module, chosen, bases).cpu(), effective_weight(module).cpu()
    X = torch.cat(list(inputs_of(study.model, chosen, [window.ids for window in sample.windows])))
    activation = input_basis(module, chosen, bases).apply(X).square().mean(0).nan_to_num().sqrt().cpu()

    scheme, values, group = None, W, chosen.inputs
    levels = group_levels = W.new_empty(0)
    span = None
    order: Any = slice(None)  # the inputs, group by group
    if isinstance(module, PackedLinear):
        order = order if module.order is None else module.order.cpu()
        qparams, scheme = module.quantized_weight().qparams, module.scheme
        group, sizes, zeros = scheme.group_size or chosen.inputs, qparams.sizes.cpu(), qparams.zero_codes.cpu()
        middle = W.new_tensor(2 ** (scheme.bits - 1))
        kind = scheme.kind.levels(scheme.bits, W.device)
        levels, group_levels = kind.listed(middle), kind.listed(zeros[0, 0]) * sizes[0, 0]
        # Measured from the middle code, so that groups with different zero points line up too.
        values = qparams.grouped(W[:, order]) / sizes[..., None] + (zeros - middle)[..., None]
        margin = 0.15 * float(levels[-1] - levels[0])
        span = (float(levels[0]) - margin, float(levels[-1]) + margin)
        values = values.clamp(*span)  # the outermost bins take whatever is clipped further still
    counts, edges = np.histogram(values.numpy(), BINS, span)

    return LayerDetail(
        variant=name,
        colour=study.colours[name],
        layer=chosen.name,
        shape=(chosen.outputs, chosen.inputs),
        scheme=scheme,
        edges=edges,
        counts=counts,
        levels=levels.numpy(),
        group=W[0, order][:group].numpy().copy(),
        rounded_group=rounded[0, order][:group].numpy().copy(),
        group_levels=group_levels.numpy(),
        activation=activation.numpy(),
        channel_error=((W - rounded).square().mean(0).sqrt() * activation).numpy(),
        weight_error=weight_error(module, W),
        text=sample.protocol.text,
        text_hash=sample.protocol.text_hash,
    )


def _group(detail: LayerDetail, hue: str) -> list[Trace]:
    size = 6 if len(detail.group) <= 128 else 3
    hover = "weight %{x}: %{y:.4g}"
    return [
        rules(detail.group_levels, -1, len(detail.group), upright=False),
        dots(None, detail.group, hover, NEUTRAL, size, "circle-open", name="original"),
        dots(None, detail.rounded_group, hover, hue, size, name=label(detail.variant)),
    ]
