"""A linear layer whose weight stays packed in memory."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qworkbench.models.linear import bias_of, float_layer, weight_of
from qworkbench.quant.grid import Grid, QuantizedWeight
from qworkbench.quant.packing import pack, unpack
from qworkbench.runtime.kernels import Kernel, find_kernel

# Packed ops win while a product is limited by reading the weights. For more rows than this it is
# faster to expand the weight once and use an ordinary product.
KERNEL_ROWS = 8


class PackedLinear(nn.Module):
    """Stands in for `nn.Linear`, or for GPT-2's `Conv1D` if `conv1d` is set."""

    words: Tensor
    scale_bits: Tensor
    zero_bits: Tensor | None

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None, conv1d: bool = False) -> None:
        super().__init__()
        grid = weight.grid
        self.out_features, self.in_features = weight.codes.shape
        self.scheme = grid.scheme
        self.conv1d = conv1d
        self._unit = grid.unit
        self._dtypes = grid.scales.dtype, torch.uint8 if grid.zeros is None else grid.zeros.dtype
        self.register_buffer("words", pack(weight.codes, grid.scheme.bits))
        self.register_buffer("scale_bits", _raw(grid.scales))
        self.register_buffer("zero_bits", None if grid.zeros is None else _raw(grid.zeros))
        self.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)
        self._kernel: tuple[tuple[torch.device, torch.dtype], Kernel | None] | None = None

    @property
    def stored_bits(self) -> int:
        return self.scheme.stored_bits(self.out_features, self.in_features, 8 * self._dtypes[0].itemsize)

    def quantized_weight(self) -> QuantizedWeight:
        zeros = None if self.zero_bits is None else self.zero_bits.view(self._dtypes[1])
        grid = Grid(self.scheme, self.scale_bits.view(self._dtypes[0]), zeros, self._unit)
        return QuantizedWeight(unpack(self.words, self.scheme.bits, self.in_features), grid)

    def to_float(self, dtype: torch.dtype) -> nn.Module:
        """An ordinary layer that holds the rounded weights."""
        return float_layer(self.quantized_weight().dequantize().to(dtype), bias_of(self), self.conv1d)

    def forward(self, x: Tensor) -> Tensor:
        # Kernels serve decoding only: one new token for each of a few sequences. So scoring a text
        # takes the same path whatever its length.
        decoding = x.dim() > 1 and x.shape[-2] == 1 and x.numel() <= KERNEL_ROWS * self.in_features
        kernel = self.kernel_for(x) if decoding and not x.requires_grad else None
        if kernel is None:
            return F.linear(x, self.quantized_weight().dequantize().to(x.dtype), self.bias)
        y = kernel(x.reshape(-1, self.in_features)).view(*x.shape[:-1], -1)
        return y if self.bias is None else y + self.bias

    def kernel_for(self, x: Tensor) -> Kernel | None:
        """Looked for on first use, since a kernel holds the codes again in its own layout."""
        key = (x.device, x.dtype)
        if self._kernel is None or self._kernel[0] != key:
            self._kernel = (key, find_kernel(self.quantized_weight(), x.dtype))
        return self._kernel[1]

    def extra_repr(self) -> str:
        return f"{self.in_features} → {self.out_features}, {self.scheme}, bias={self.bias is not None}"

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_kernel": None}


def _raw(tensor: Tensor) -> Tensor:
    """A tensor's bits as integers, because `.to(dtype)` would round a float buffer a second time."""
    return tensor.contiguous().view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.dtype.itemsize])


def packed_layers(model: nn.Module) -> dict[str, PackedLinear]:
    return {name: module for name, module in model.named_modules() if isinstance(module, PackedLinear)}


def effective_weight(layer: nn.Module) -> Tensor:
    """What a layer multiplies by, packed or not: (outputs, inputs) in float32."""
    return layer.quantized_weight().dequantize() if isinstance(layer, PackedLinear) else weight_of(layer).float()
