"""A packed weight as named tensors. Our own layout and a saved study both hold it so."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qworkbench.grids.common.packing import pack, unpack, words_for
from qworkbench.grids.common.qparams import TENSORS, QParams, QuantizedWeight
from qworkbench.grids.common.scheme import Scheme


def tensors_of(weight: QuantizedWeight) -> dict[str, Tensor]:
    qparams = weight.qparams
    scales = qparams.stored_scales
    if scales.dtype == torch.float8_e8m0fnu:  # not every reader has it
        scales = scales.view(torch.uint8)
    tensors = {"codes": pack(weight.codes, qparams.scheme.code_bits), **qparams.tensors, "scales": scales}
    if qparams.unit != 1:
        tensors["unit"] = torch.tensor(qparams.unit, dtype=torch.float64)
    return tensors if weight.order is None else tensors | {"order": weight.order}


def weight_from(scheme: Scheme, tensors: Mapping[str, Any], inputs: int) -> QuantizedWeight:
    """Damaged tensors raise KeyError or ValueError, here or in `check_shapes`."""
    count = inputs // scheme.kind.dim
    numbers: dict[str, Any] = {name: tensors.get(name) for name in TENSORS}
    if tensors["codes"].shape[1] != words_for(count, scheme.code_bits):
        raise ValueError(f"its width is not that of {scheme.code_bits}-bit codes")
    scales = tensors["scales"]
    numbers["scales"] = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
    qparams = QParams(scheme, unit=float(tensors.get("unit", 1)), **numbers)
    order = tensors["order"] if scheme.scattered else None
    return QuantizedWeight(unpack(tensors["codes"], scheme.code_bits, count), _from_version_1(qparams), order)


def check_shapes(weight: QuantizedWeight, outputs: int, inputs: int) -> None:
    """Kernels trust a layer's shapes, so whatever does not fit raises ValueError."""
    scheme, names = weight.qparams.scheme, ["scales"] if weight.qparams.scheme.symmetric else ["scales", "zeros"]
    size, block = scheme.group_size or inputs, scheme.kind.super_block
    if size < 1 or inputs % (block or size) or size != (scheme.kind.group_size or size):
        raise ValueError(f"groups of {size} do not divide its inputs, or are not its grid's")
    shapes = dict.fromkeys(names, (outputs, inputs // size))
    shapes |= {f"super_{name}": (outputs, inputs // block) for name in names if block}
    if weight.shape != (outputs, inputs) or shapes != {name: t.shape for name, t in weight.qparams.tensors.items()}:
        raise ValueError("the shapes of its tensors do not match the config")


def _from_version_1(qparams: QParams) -> QParams:
    """Version 1 held scales multiplied out, some in a wider dtype, and offsets as zero points in float32."""
    grid, scales, zeros = qparams.scheme.kind, qparams.scales, qparams.zeros
    if grid.scale_dtype is None or not scales.is_floating_point():
        return qparams
    if zeros is not None and zeros.dtype == torch.float32 and grid.offsets:
        zeros = zeros * scales.float() if grid.super_block else (zeros * scales.float()).half()
    if not grid.super_block:
        return replace(qparams, scales=scales.to(grid.scale_dtype), zeros=zeros)
    least, most = (0, 63) if grid.offsets else (-128, 127)
    sharing = grid.super_block // (grid.group_size or 1)
    scales, super_scales = _factored(scales.float(), sharing, least, most)
    zeros, super_zeros = (None, None) if zeros is None else _factored(zeros, sharing, least, most)
    return replace(qparams, scales=scales, zeros=zeros, super_scales=super_scales, super_zeros=super_zeros)


def _factored(numbers: Tensor, sharing: int, least: int, most: int) -> tuple[Tensor, Tensor]:
    """Each super-block as whole numbers and the float16 step that it was made of."""
    if numbers.dim() != 2 or numbers.shape[1] % sharing:
        raise ValueError("its scales do not fill whole super-blocks")
    outputs, numbers = len(numbers), numbers.reshape(-1, sharing)
    largest = numbers.gather(1, numbers.abs().argmax(1, keepdim=True))
    steps, wholes, left = torch.zeros_like(largest), torch.zeros_like(numbers), largest[:, 0].nonzero()[:, 0]
    for whole in (most, *([least] if least else []), *range(most - 1, 0, -1)):
        step = (largest[left] / whole).half().float()
        tried = (numbers[left] / step).round().clamp(least, most)
        exact = ((tried * step - numbers[left]).abs() <= 1e-6 * largest[left].abs()).all(1)
        steps[left[exact]], wholes[left[exact]], left = step[exact], tried[exact], left[~exact]
        if not len(left):
            return wholes.view(outputs, -1).to(torch.int8), steps.view(outputs, -1).half()
    raise ValueError("its scales are not those of its grid")
