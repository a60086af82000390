"""One file for each grid: the values that a weight may take, and how they are stored.

Read `integers`, then `nf4`, then `q4_k`, then `iq2`. `common.grid` says what a grid provides.
"""

from qworkbench.grids.common.grid import Grid
from qworkbench.grids.common.qparams import QParams, QuantizedWeight
from qworkbench.grids.common.registry import GRIDS
from qworkbench.grids.common.scheme import Scheme

__all__ = ["GRIDS", "Grid", "QParams", "QuantizedWeight", "Scheme"]
