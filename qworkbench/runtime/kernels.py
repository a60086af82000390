"""Multiply by packed weights with torch's own ops, where their limits allow.

These ops are private to torch, so each is compared with the plain product before it is trusted.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from qworkbench.errors import first_line, warn
from qworkbench.quant.grid import QuantizedWeight

Kernel = Callable[[Tensor], Tensor]

INT4_GROUPS = (256, 128, 64, 32)
# The ops work in bfloat16, which is good to about 0.4%. A wrong layout is off by 100% or more.
TOLERANCE = 0.03


def find_kernel(weight: QuantizedWeight, dtype: torch.dtype) -> Kernel | None:
    """A function from (rows, inputs) to (rows, outputs), both in `dtype`; or None where no op applies."""
    bits, device = weight.grid.scheme.bits, weight.codes.device
    if weight.grid.scheme.grid != "int":
        return None
    try:
        op = _int4(weight) if bits <= 4 else _int8(weight)
        if op is None:
            return None
        # Not drawn from the global generator, which belongs to the user.
        x = torch.randn(2, weight.codes.shape[1], generator=torch.Generator().manual_seed(0)).to(device, torch.float32)
        expected = x @ weight.dequantize().T
        if (op(x.bfloat16()).float() - expected).norm() <= TOLERANCE * expected.norm():
            # The copy is needed even from bfloat16: the CPU's int8 op crashes on unaligned memory.
            return lambda x: op(x.to(torch.bfloat16, copy=True, memory_format=torch.contiguous_format)).to(dtype)
        problem = "disagrees with the plain product"
    except (RuntimeError, AttributeError) as error:
        problem = f"failed ({first_line(error)})"
    warn([f"torch's packed op for {bits} bits on {device} {problem}, so the slower plain product is used."])
    return None


def _int4(weight: QuantizedWeight) -> Kernel | None:
    """The op computes (code − 8) × scale + offset. Codes of 2 and 3 bits fit it too."""
    codes, grid = weight.codes, weight.grid
    outputs, inputs = codes.shape
    our_group = inputs // grid.scales.shape[1]
    group = next((size for size in INT4_GROUPS if our_group % size == 0), None)
    if group is None or outputs % 16:
        return None
    scales = grid.sizes
    # Moving narrower codes to the middle of 0..15 makes a symmetric grid's offset exactly 0.
    shift = 8 - 2 ** (grid.scheme.bits - 1)
    table = torch.stack([scales, (8 - shift - grid.zero_codes) * scales], -1)
    table = table.repeat_interleave(our_group // group, 1).transpose(0, 1).bfloat16().contiguous()
    codes = (codes + shift).contiguous()

    if codes.device.type == "cpu":
        packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes.int(), 1)
        return lambda x: torch._weight_int4pack_mm_for_cpu(x, packed, group, table)
    if codes.device.type == "cuda" and torch.cuda.get_device_capability(codes.device) >= (8, 0):
        tiles = next(count for count in (8, 4, 2) if inputs % (16 * count) == 0)
        packed = torch.ops.aten._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], tiles)
        return lambda x: torch._weight_int4pack_mm(x, packed, group, table)
    return None


def _int8(weight: QuantizedWeight) -> Kernel | None:
    """The op takes one scale for each row, no zero points, and only multiples of 16 inputs."""
    codes, grid = weight.codes, weight.grid
    if codes.device.type != "cpu" or grid.zeros is not None or grid.scales.shape[1] > 1 or codes.shape[1] % 16:
        return None
    steps, scales = weight.steps().flatten(1).to(torch.int8), grid.scales[:, 0].bfloat16().contiguous()
    return lambda x: torch._weight_int8pack_mm(x, steps, scales)
