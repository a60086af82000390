"""Round one real group of weights, with nothing else involved."""

import torch
from torch import Tensor

from qworkbench.core.errors import real_number, whole_number
from qworkbench.grids.common.qparams import min_max_qparams
from qworkbench.grids.common.scheme import Scheme
from qworkbench.models.structure.blocks import Layer
from qworkbench.results.microscope import GroupRounding

CLIPS = [step / 50 for step in range(15, 51)]


def round_group(
    layer: Layer, W: Tensor, row: int, group: int, scheme: Scheme, clip: float, dtype: torch.dtype
) -> GroupRounding:
    size = scheme.group_size or layer.inputs
    row = whole_number("row", row, 0, layer.outputs - 1)
    group = whole_number("group", group, 0, layer.inputs // size - 1)
    clip = real_number("clip", clip, 0.05, 1)
    weights = W[row, group * size : (group + 1) * size].float().cpu()

    # One row for the clip that was asked for, and one for each clip of the curve.
    clips = torch.tensor([clip, *CLIPS], dtype=torch.float32)[:, None]
    copies = weights.expand(len(clips), -1)
    full = min_max_qparams(copies, scheme, dtype)
    qparams = full.resized(full.sizes * clips)
    rounded = qparams.round(copies).dequantize()
    errors = (rounded - copies).norm(dim=1) / weights.norm().clamp(min=1e-30)
    levels = qparams.levels.listed(qparams.zero_codes[0, 0]) * qparams.sizes[0, 0]
    return GroupRounding(
        layer=layer.name,
        row=row,
        group=group,
        scheme=scheme,
        clip=clip,
        weights=weights.numpy().copy(),
        rounded=rounded[0].numpy(),
        levels=levels.sort().values.numpy(),
        bits_per_weight=scheme.stored_bits(1, size, 8 * dtype.itemsize) / size,
        error=float(errors[0]),
        error_by_clip=tuple(zip(CLIPS, errors[1:].tolist(), strict=True)),
    )
