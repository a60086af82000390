"""Evenly spaced integers of 2 to 8 bits: weight = scale × (code − zero)."""

import torch
from torch import Tensor

from qworkbench.grids import GRIDS, Grid, QParams, Scheme
from qworkbench.grids.common.qparams import group_range, group_reach, signed_scales, storable


@GRIDS.add
class PlainIntegers(Grid):
    name = "int"
    summary = "Evenly spaced integers"
    plain = True

    def min_max(self, W: Tensor, scheme: Scheme, dtype: torch.dtype) -> QParams:
        top = 2**scheme.bits - 1
        if scheme.symmetric:
            return QParams(scheme, storable(2 * group_reach(W, scheme) / top, dtype))
        low, high = group_range(W, scheme)
        scales = storable((high - low) / top, dtype)
        return QParams(scheme, scales, (-low / scales.float()).round().clamp(0, top).to(torch.uint8))

    def full_range(self, W: Tensor, scheme: Scheme, dtype: torch.dtype) -> QParams:
        if not scheme.symmetric:
            return self.min_max(W, scheme, dtype)
        return QParams(scheme, storable(signed_scales(*group_range(W, scheme), scheme.bits), dtype))
