"""What a method is given to work on: the weights of layers that share an input, and what calibration showed of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from qworkbench.core.errors import NumericalError, SettingError
from qworkbench.grids import QParams, QuantizedWeight, Scheme
from qworkbench.hardware.precision import full_float32
from qworkbench.methods.common.hessian import Factor, factor
from qworkbench.methods.common.ranges import Fit
from qworkbench.methods.common.row_shards import by_rows
from qworkbench.methods.common.stack import Stack
from qworkbench.models.finite import finite
from qworkbench.models.structure.blocks import Layer


@dataclass(frozen=True)
class Statistics:
    """H = XᵀX. Correcting solvers also get the `cross_term` (Y − X Wᵀ)ᵀ X, as a function of W and H, and guided ones
    `curvatures`. Experts have neither, since the original may have sent them other tokens.
    """

    H: Tensor
    cross_term: Callable[[Tensor, Tensor], Tensor] | None = None
    curvatures: Mapping[Layer, Tensor] = field(default_factory=dict)
    factors: dict[object, Factor] = field(default_factory=dict)  # only the last: a head is solved in many pieces


@dataclass(frozen=True)
class Unpacked:
    """Weights that no packed layer holds: some are left in float, or their groups run down the columns."""

    values: Tensor

    def dequantize(self) -> Tensor:
        return self.values

    def split(self, rows: list[int]) -> list["Unpacked"]:
        return [Unpacked(part) for part in self.values.split(rows)]


Rounded = QuantizedWeight | Unpacked


@dataclass(frozen=True)
class InputSums:
    """Of each input channel: its mean and its largest magnitude. H is there for a method that asks for it."""

    magnitudes: Tensor
    peaks: Tensor
    H: Tensor | None
    tokens: int = 0


@dataclass(frozen=True)
class ScalingProblem:
    """layers: each one's weights, and how its grid is fitted. inputs: it takes a pass over the calibration.

    share: averages over channels that must have one scale, as under grouped-query attention.
    """

    name: str
    layers: Sequence[tuple[Tensor, Fit]]
    inputs: Callable[[], InputSums]
    share: Callable[[Tensor], Tensor] = lambda scales: scales


@dataclass(frozen=True)
class LayerProblem:
    """W holds the `layers`, one above another. `clippable` says which of its rows AWQ may clip, if not all."""

    stack: Stack
    layers: Sequence[Layer]
    W: Tensor
    fit: Fit
    statistics: Statistics | None
    notify: Callable[[str], None]
    clippable: Tensor | None = None
    function: Any = None  # the user's own solver
    full_range: bool = False

    @property
    def H(self) -> Tensor:
        assert self.statistics is not None
        return self.statistics.H

    @property
    def names(self) -> str:
        return ", ".join(layer.name for layer in self.layers)

    @full_float32()
    def solve(self) -> Rounded:
        if self.fit.options.down:
            return self._down_the_columns()
        if self.statistics is None:
            W, qparams = self.ranges()
            return qparams.round(W)
        if not finite(self.H, f"The calibration input of {self.names}").any():
            self.notify(f"{self.names}: calibration gave no input, so the weights were rounded to nearest.")
            return self.plain(self.W).round(self.W)
        return self.stack.solver.solve(self)

    def plain(self, W: Tensor) -> QParams:
        """The scales that need no calibration."""
        if self.full_range or self.stack.having("full_range"):
            return self.fit.scheme.kind.full_range(W, self.fit.scheme, self.fit.dtype)
        return self.fit(W)

    def ranges(self, importance: Tensor | None = None) -> tuple[Tensor, QParams]:
        """The weights to round and their scales, after any clipping by the stack's methods."""
        choosers = (method for method in self.stack if method.finds_ranges or not self.stack.finds_ranges)
        chosen = next(filter(None, (each.ranges(self, importance) for each in choosers)), None)
        return chosen or (self.W, self.plain(self.W))

    def factor(
        self, damping: float, act_order: bool, held_back: int = 0, setting: str = "damping", group: int = 1
    ) -> Factor:
        """H's Cholesky factor. A notice names the `setting` if it had to be raised."""
        assert self.statistics is not None
        factors, key = self.statistics.factors, (damping, act_order, held_back, self.fit.scheme.kind.dim, group)
        if key not in factors:
            factors.clear()
            factors[key] = factor(self.H, *key)
        if (used := factors[key].damping) is None:
            self.notify(f"{self.names}: no {setting} made the Hessian usable, so it was not used.")
        elif used != damping:
            change = f"{setting} was raised from {damping:g} to {used:g}"
            self.notify(f"{self.names}: the Hessian was singular, so {change}.")
        return factors[key]

    def refine(self, W: Tensor, weight: QuantizedWeight) -> QuantizedWeight:
        return self.stack.descent.refine(W, self.H, weight) if self.stack.descent else weight

    def by_rows(
        self, W: Tensor, qparams: QParams, solve: Callable[[Tensor, QParams], QuantizedWeight]
    ) -> QuantizedWeight:
        """Solve and refine. Rows are independent, so several processes each take some."""
        return by_rows(W, lambda rows, at: self.refine(rows, solve(rows, qparams.mapped(lambda tensor: tensor[at]))))

    def _down_the_columns(self) -> Unpacked:
        down, columns = self.fit.options.down, self.W.T.contiguous()
        size = min(down, len(self.W)) if isinstance(down, int) else len(self.W)
        if len(self.W) % size:
            raise SettingError(
                f"Groups of {size} do not divide the {len(self.W)} outputs of {self.names}.", "Choose a size that does."
            )
        fit = replace(self.fit, scheme=replace(self.fit.scheme, group_size=size))
        return Unpacked(fit(columns).round(columns).dequantize().T)


class LayerSolver:
    """Puts layers' problems to a stack, and gathers notices. `unpackable` says why no packed layer can hold them."""

    def __init__(
        self, stack: Stack, fit_of: Callable[[Layer, Scheme], Fit], function: Any = None, unpackable: Sequence[str] = ()
    ) -> None:
        self.stack, self.fit_of, self._function, self._unpackable = stack, fit_of, function, unpackable
        self.notices = [f"Simulated: with {why}, the rounded weights are held as floats." for why in unpackable]

    def solve(
        self,
        weights: Mapping[Layer, Tensor],
        schemes: Mapping[str, Scheme],
        statistics: Statistics | None,
        clippable: Mapping[Layer, Tensor] | None = None,
    ) -> dict[Layer, Rounded]:
        """Layers with one input and one scheme are stacked: the loop over columns then runs once for all."""
        alike: dict[tuple[Fit, Layer | None], list[Layer]] = {}
        for layer, W in weights.items():
            if not W.isfinite().all():
                raise NumericalError(
                    f"The weights of {layer.name} hold NaN or infinite values.",
                    "The original model is damaged: fetch it again.",
                )
            fit = self.fit_of(layer, schemes[layer.name])
            alike.setdefault((fit, None if fit.is_plain else layer), []).append(layer)
        solved: dict[Layer, Rounded] = {}
        for (fit, _), layers in alike.items():
            W = fit.prepared(torch.cat([weights[layer] for layer in layers]))
            rows = torch.cat([clippable[layer] for layer in layers]) if clippable else None
            problem = LayerProblem(self.stack, layers, W, fit, statistics, self.notices.append, rows, self._function)
            stacked = problem.solve()
            if self._unpackable:
                stacked = Unpacked(stacked.dequantize().to(fit.dtype).float())
            solved |= zip(layers, stacked.split([layer.outputs for layer in layers]), strict=True)
        return solved
