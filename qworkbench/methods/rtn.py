"""Round to nearest: each weight goes to the closest level of its group's grid. It is the baseline."""

from dataclasses import dataclass

from torch import Tensor

from qworkbench.grids import QParams, QuantizedWeight
from qworkbench.methods.common.method import METHODS, Solver


@METHODS.add
@dataclass(frozen=True)
class RoundToNearest(Solver):
    name = "rtn"
    summary = "Round each weight to the nearest level"
    calibrated = False
    implied = groups_down = True

    def round(self, W: Tensor, H: Tensor, qparams: QParams) -> QuantizedWeight:
        return qparams.round(W)
