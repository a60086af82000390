"""A linear layer whose weight stays packed in memory."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from qworkbench.core.errors import ModelError
from qworkbench.grids import QuantizedWeight
from qworkbench.kernels.dispatch import product_for
from qworkbench.kernels.tiles import Tiles
from qworkbench.models.linear import bias_of, float_layer, weight_of


class PackedLinear(nn.Module):
    """Stands in for `nn.Linear`, or for GPT-2's `Conv1D` if `conv1d` is set."""

    words: Tensor
    order: Tensor | None

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None, conv1d: bool = False) -> None:
        super().__init__()
        tiles = Tiles.of(weight)
        self.out_features, self.in_features = weight.shape
        self.scheme = weight.qparams.scheme
        self.conv1d = conv1d
        self._layout, self._names = tiles.layout, tuple(tiles.numbers)
        for name, tensor in {"words": tiles.words, **tiles.numbers, "order": weight.order}.items():
            self.register_buffer(name, tensor)
        self._shapes = _shapes(tiles)
        self.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)

    @property
    def tiles(self) -> Tiles:
        tiles = Tiles(self._layout, self.words, {name: getattr(self, name) for name in self._names})
        if _shapes(tiles) != self._shapes:  # kernels are given addresses, and would read past the end
            raise ModelError(
                "A packed layer's integers have been cast or replaced, as `.type()` does.",
                "Load or make the variant again, and change its dtype with `.to()`.",
            )
        return tiles

    @property
    def stored_bits(self) -> int:
        return self.scheme.stored_bits(
            self.out_features, self.in_features, 8 * dict(self._layout.stored)["scales"].itemsize
        )

    def quantized_weight(self) -> QuantizedWeight:
        return replace(self.tiles.weight(), order=self.order)

    def to_float(self, dtype: torch.dtype) -> nn.Module:
        """An ordinary layer that holds the rounded weights."""
        return float_layer(self.quantized_weight().dequantize().to(dtype), bias_of(self), self.conv1d)

    def forward(self, x: Tensor) -> Tensor:
        tiles, rows = self.tiles, x.reshape(-1, x.shape[-1])
        if self.order is not None:  # kernels need each group's inputs side by side
            rows = rows[:, self.order]
        return product_for(tiles, rows)(tiles, rows, self.bias).view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return f"{self.in_features} → {self.out_features}, {self.scheme}, bias={self.bias is not None}"


def _shapes(tiles: Tiles) -> list[object]:
    return [(each.dtype, each.shape, each.is_contiguous()) for each in (tiles.words, *tiles.numbers.values())]


def packed_layers(model: nn.Module) -> dict[str, PackedLinear]:
    return {name: module for name, module in model.named_modules() if isinstance(module, PackedLinear)}


def bits_per_weight(model: nn.Module) -> float | None:
    """Over the packed layers, if there are any, with their scales and zero points."""
    layers = packed_layers(model).values()
    weights = sum(layer.out_features * layer.in_features for layer in layers)
    return sum(layer.stored_bits for layer in layers) / weights if layers else None


def shape_of(layer: nn.Module) -> tuple[int, ...]:
    """(outputs, inputs), without expanding a packed layer to find out."""
    return (layer.out_features, layer.in_features) if isinstance(layer, PackedLinear) else weight_of(layer).shape


def effective_weight(layer: nn.Module) -> Tensor:
    """What a layer multiplies by, packed or not: (outputs, inputs) in float32."""
    return layer.quantized_weight().dequantize() if isinstance(layer, PackedLinear) else weight_of(layer).float()
