"""Where in the model the error is."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from qworkbench.core.csv_files import Records
from qworkbench.core.display import ByVariant, OfVariant, Plotted, Table
from qworkbench.core.record import stored
from qworkbench.grids.common.scheme import Scheme


@stored("VariantErrors")
@dataclass(frozen=True)
class VariantErrors:
    """Relative errors by layer name: the root mean square over tokens of |error| / |original|.

    accumulated: with the variant running by itself, so earlier layers' errors are included. For a layer
        that writes into the residual stream it is the stream's error after that; else its output's.
    local: the layer alone, on the original's inputs.
    weight: |W − Ŵ| / |W|, which involves no text.
    stream: the residual stream's error after each block.
    """

    accumulated: Mapping[str, float]
    local: Mapping[str, float]
    weight: Mapping[str, float]
    stream: tuple[float, ...]


@stored("LayerErrors")
@dataclass(frozen=True, repr=False, eq=False)
class LayerErrors(Plotted, ByVariant[VariantErrors]):
    """`blocks[b]` maps each projection of block b ("mlp.down_proj") to its layer's full name.

    It lists every block. While a job runs, the entries cover only the blocks that are finished.
    """

    blocks: tuple[Mapping[str, str], ...]
    text: str
    text_hash: str
    tokens: int
    notices: tuple[str, ...] = ()

    def table(self) -> Table:
        rows = []
        for name, errors in self.items():
            if errors.stream:
                worst = max(errors.local, key=errors.local.__getitem__)
                rows.append((name, f"{errors.stream[-1]:.1%}", f"{worst} ({errors.local[worst]:.1%})"))
        header = ("variant", "error after the last block", "largest local error")
        return Table(header, rows, [f"Relative errors on {self.tokens:,} tokens of {self.text}.", *self.notices])

    def records(self) -> Records:
        rows = [(n, la, e.accumulated[la], e.local[la], e.weight[la]) for n, e in self.items() for la in e.local]
        return [("variant", "layer", "accumulated", "local", "weight"), *rows]


@stored("LayerDetail")
@dataclass(frozen=True, repr=False, eq=False)
class LayerDetail(OfVariant):
    """One layer of one variant. `scheme` is None where the layer is held in float, and so has no grid.

    edges, counts: a histogram of the original weights. With a grid it is in steps (weight / scale), so
        that all groups share one axis, on which the grid has its `levels`. Weights and activations are as they were
        after any transform.
    group, rounded_group, group_levels: the first group's weights before and after, and its grid.
    activation: the root mean square of each input channel.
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

    def table(self) -> Table:
        rows = [
            ("layer", f"{self.layer} in {self.variant}"),
            ("shape", f"{self.shape[0]} outputs × {self.shape[1]} inputs"),
            ("grid", f"{self.scheme.bits} bits" if self.scheme else "none: the layer is held in float"),
            ("weight error", f"{self.weight_error:.1%}"),
            ("worst input channel", str(self.channel_error.argmax())),
        ]
        return Table((), rows, [f"Activations are from {self.text}."])
