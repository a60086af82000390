"""8-bit floats. Their levels are all the finite values of torch's two dtypes."""

import torch

from qworkbench.grids import GRIDS, Grid
from qworkbench.grids.common.levels import mirrored


@GRIDS.add
class FP8(Grid):
    name = "fp8"
    summary = "8-bit floats (E4M3)"
    bits = 8
    table = mirrored(torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float())


@GRIDS.add
class WideFP8(FP8):
    name = "fp8_e5m2"
    summary = "8-bit floats with more range and less precision (E5M2)"
    table = mirrored(torch.arange(124, dtype=torch.uint8).view(torch.float8_e5m2).float())
