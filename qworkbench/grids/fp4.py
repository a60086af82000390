"""4-bit floats (E2M1). FP4, MXFP4 and NVFP4 differ only in their scales."""

import torch
from torch import Tensor

from qworkbench.grids import GRIDS, Grid, QParams, Scheme
from qworkbench.grids.common.levels import mirrored
from qworkbench.grids.common.qparams import group_reach, storable


@GRIDS.add
class FP4(Grid):
    name = "fp4"
    summary = "4-bit floats (E2M1), with an ordinary scale"
    bits = 4
    table = mirrored(torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float32))
    span = (1.5, 0.8)  # the levels are sparse at the top, so a wider range can pay too


@GRIDS.add
class MXFP4(FP4):
    name = "mxfp4"
    summary = "4-bit floats, with a power of two as the scale"
    group_size = 32
    scale_dtype = torch.float8_e8m0fnu
    span = (2.0, 0.5)

    def min_max(self, W: Tensor, scheme: Scheme, dtype: torch.dtype) -> QParams:
        """The standard's rule, which clips a weight that falls between 6 and 8."""
        return QParams(scheme, storable((group_reach(W, scheme).log2().floor() - 2).exp2(), self.scale_dtype))


@GRIDS.add
class NVFP4(FP4):
    name = "nvfp4"
    summary = "4-bit floats, with an 8-bit float as the scale"
    group_size = 16
    scale_dtype = torch.float8_e4m3fn
    has_unit = True

    def min_max(self, W: Tensor, scheme: Scheme, dtype: torch.dtype) -> QParams:
        sizes = group_reach(W, scheme) / W.new_tensor(6)
        # Checkpoints store the reciprocal of the unit, so it is that which has to be a float32.
        unit = 1 / float(torch.finfo(self.scale_dtype).max / sizes.max().clamp(min=1e-30)) if sizes.any() else 1.0
        return QParams(scheme, storable(sizes / unit, self.scale_dtype), unit=unit)
