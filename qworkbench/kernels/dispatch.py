"""Choose how to multiply by a packed weight. It is done once for each kind of layer, device and number of rows."""

from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from qworkbench.hardware.trust import trusted
from qworkbench.kernels.tiles import Product, Tiles

# Kernels that work in bfloat16 are good to about 0.4%. A wrong layout is off by 100% or more.
TOLERANCE = 0.03
SAMPLED_OUTPUTS = 64
# A later candidate costs memory or precision, so it has to be this many times faster to be worth it.
CLEAR_LEAD = 1.25
# Imported on first use, since numba and Triton each take a second.
BACKENDS = {"cpu": "qworkbench.kernels.cpu.products", "cuda": "qworkbench.kernels.gpu.products"}

_chosen: dict[tuple[Any, ...], Product] = {}


def product_for(tiles: Tiles, x: Tensor) -> Product:
    """x: (rows, inputs). Kernels have no gradients, and torch.compile cannot see into them."""
    wants_gradient = x.requires_grad and torch.is_grad_enabled()
    if wants_gradient or torch.compiler.is_compiling() or x.device.type not in BACKENDS:
        return Tiles.plain_product
    if x.device != tiles.words.device or x.dtype == torch.float64 or not len(x):
        return Tiles.plain_product
    backend = import_module(BACKENDS[x.device.type])
    rows = next((count for count in backend.ROW_COUNTS if len(x) <= count), backend.ROW_COUNTS[-1])
    key = (tiles.layout.kind, x.device, x.dtype, rows)
    if key not in _chosen:
        _chosen[key] = _choose(backend, tiles, rows, x.dtype)
    return _chosen[key]


@torch.no_grad()
def _choose(backend: Any, tiles: Tiles, rows: int, dtype: torch.dtype) -> Product:
    layout, device = tiles.layout, tiles.words.device
    tiles = replace(tiles, words=tiles.words.detach())  # so that any copy which a candidate keeps goes with this
    # Not drawn from the global generator, which belongs to the user.
    generator = torch.Generator().manual_seed(0)
    x, bias = (
        torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device, dtype)
        for shape in [(rows, layout.inputs), (layout.outputs,)]
    )
    sample = torch.linspace(0, layout.outputs - 1, SAMPLED_OUTPUTS, dtype=torch.float32).long().to(device)
    expected = x.float() @ tiles.weight(sample).dequantize().T
    bias *= expected.abs().mean()  # so that it neither hides the product nor is hidden by it
    expected += bias[sample]

    def agrees(product: Product) -> bool:
        return bool((product(tiles, x, bias)[:, sample].float() - expected).norm() <= TOLERANCE * expected.norm())

    sound = [
        product
        for product in backend.candidates(layout, device, dtype, rows)
        if trusted(f"The kernel {product.__name__} for {layout.scheme.bits} bits on {device}", partial(agrees, product))
    ]
    if len(sound) < 2:
        return sound[0] if sound else Tiles.plain_product
    times: dict[Product, float] = {}

    def timed(product: Product) -> bool:
        times[product] = backend.seconds(partial(product, tiles, x, None), device)
        return True

    for product in sound:
        trusted(f"Timing {product.__name__} on {device}", partial(timed, product))
    first = next(iter(times), sound[0])
    return min(times, key=lambda product: times[product] * (1 if product is first else CLEAR_LEAD), default=first)
