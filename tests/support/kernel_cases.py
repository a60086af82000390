"""Layers that between them take every branch of the kernels, on any device."""

import torch

from qworkbench.formats.gguf import blocks
from qworkbench.grids import GRIDS
from qworkbench.grids.common.options import GridOptions
from qworkbench.grids.common.scheme import Scheme
from qworkbench.kernels.tiles import Tiles
from qworkbench.methods.common.ranges import Fit

# The scheme, the dtype of its scales, and the layer's outputs and inputs.
CASES = {
    "int4": (Scheme(4, 64, True), torch.bfloat16, 48, 128),
    "int4-zeros-ragged": (Scheme(4, 32, False), torch.float16, 75, 1120),
    "int4-g16-float-zeros": (Scheme(4, 16, False, float_zeros=True), torch.float32, 32, 96),
    "int2": (Scheme(2, 128, True), torch.bfloat16, 16, 256),
    "int3-zeros": (Scheme(3, 32, False), torch.bfloat16, 40, 96),
    "int5": (Scheme(5, 48, True), torch.float16, 16, 96),
    "int6": (Scheme(6, 64, False), torch.bfloat16, 16, 64),
    "int7": (Scheme(7, 32, True), torch.bfloat16, 16, 64),
    "int8-channel": (Scheme(8, None, True), torch.float32, 20, 192),
    "nf4": (Scheme(4, 64, True, "nf4"), torch.bfloat16, 32, 128),
    "mxfp4": (Scheme(4, 32, True, "mxfp4"), torch.bfloat16, 16, 64),
    "nvfp4": (Scheme(4, 16, True, "nvfp4"), torch.bfloat16, 16, 64),
    "fp8": (Scheme(8, 32, True, "fp8"), torch.bfloat16, 16, 64),
    "q4_1": (Scheme.of_grid("q4_1"), torch.bfloat16, 20, 96),
    "q4_k": (Scheme.of_grid("q4_k"), torch.bfloat16, 20, 768),
    "q6_k": (Scheme.of_grid("q6_k"), torch.bfloat16, 32, 512),
    "q2_k": (Scheme.of_grid("q2_k"), torch.bfloat16, 20, 512),
    "iq4_xs": (Scheme.of_grid("iq4_xs"), torch.bfloat16, 16, 256),
    "iq2_xxs": (Scheme.of_grid("iq2_xxs"), torch.bfloat16, 20, 512),
    "iq2_s": (Scheme.of_grid("iq2_s"), torch.bfloat16, 20, 256),
    "iq3_xxs": (Scheme.of_grid("iq3_xxs"), torch.bfloat16, 20, 256),
    "iq3_s": (Scheme.of_grid("iq3_s"), torch.bfloat16, 20, 256),
}


def hqq_grid(W, scheme, dtype):
    return Fit(scheme, dtype, GridOptions(fit="hqq"))(W)


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def random_blocks(grid, count):
    """Random bytes, but for their float16s. Those are small and of either sign, and the first two blocks have a 0."""
    size, generator = blocks.block_bytes(grid, 1, GRIDS[grid].block), torch.Generator().manual_seed(0)
    data = torch.randint(256, (count, size), dtype=torch.uint8, generator=generator)
    halves = random(count, 1 + GRIDS[grid].offsets).fill_diagonal_(0).half().view(torch.uint8)
    start = size - halves.shape[1] if grid in ("q2_k", "q3_k", "q6_k") else 0
    data[:, start : start + halves.shape[1]] = halves
    return data


def weight_of(scheme, dtype, outputs, inputs, device="cpu"):
    W = random(outputs, inputs).to(device)
    return (hqq_grid if scheme.float_zeros else scheme.kind.full_range)(W, scheme, dtype).round(W)


def error_of(product, case, rows, dtype=torch.float32, device="cpu", with_bias=True):
    """How far a product is from the exact one, relative to its size."""
    weight = weight_of(*CASES[case], device)
    outputs, inputs = weight.shape
    x, bias = random(rows, inputs, seed=1).to(device, dtype), (5 * random(outputs, seed=2)).to(device, dtype)
    expected = x.float() @ weight.dequantize().T + with_bias * bias.float()
    y = product(Tiles.of(weight), x, bias if with_bias else None)
    assert y.dtype == dtype and y.shape == expected.shape
    return float((y.float() - expected).norm() / expected.norm())
