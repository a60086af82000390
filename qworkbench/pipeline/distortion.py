"""How a layer's KL changes with its grid: as its squared rounding error does, which a few of its rows show."""

from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor

from qworkbench.grids import Scheme
from qworkbench.hardware.memory_maps import release_pages
from qworkbench.methods.clip import search_qparams
from qworkbench.models.linear import weight_of
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.structure.blocks import Layer
from qworkbench.models.structure.experts import is_expert

SAMPLED_ROWS, TABLE_ROWS = 16, 256
EXPERT_ROWS = 2  # a block's experts get one grid, so their rows add up
WEIGHTS_AT_ONCE = 2**21
# Error feedback moves weights before they are rounded. On a coarse grid it moves them so far that many are clipped.
FEEDBACK_PENALTY = 4.0


def distortions(
    loaded: LoadedModel, wanted: Mapping[Layer, Collection[Scheme]], tick: Callable[[float], None]
) -> dict[tuple[Layer, Scheme], float]:
    """Each layer's squared error on each of its schemes, as a share of its squared weights."""
    alike: dict[tuple[Scheme, int], list[Layer]] = {}
    for layer, schemes in wanted.items():
        for scheme in schemes:
            alike.setdefault((scheme, layer.inputs), []).append(layer)
    samples, found = {layer: _some_rows(loaded, layer) for layer in wanted}, {}
    for done, ((scheme, inputs), layers) in enumerate(alike.items()):
        tick(done / len(alike))
        W = torch.cat([samples[layer] for layer in layers])
        parts = W.split(max(1, WEIGHTS_AT_ONCE // inputs))
        errors = torch.cat([_row_errors(part, scheme, loaded.stored_dtype) for part in parts])
        for layer, own in zip(layers, errors.split([len(samples[layer]) for layer in layers]), strict=True):
            share = float(own.sum() / samples[layer].square().sum().clamp(min=1e-30))
            found[layer, scheme] = share * (1 + FEEDBACK_PENALTY * share)
    return found


def _some_rows(loaded: LoadedModel, layer: Layer) -> Tensor:
    count = min(layer.outputs, TABLE_ROWS if layer.role else EXPERT_ROWS if is_expert(layer.name) else SAMPLED_ROWS)
    rows = torch.randperm(layer.outputs, generator=torch.Generator().manual_seed(0))[:count]
    W = weight_of(loaded.model.get_submodule(layer.name))
    sample = W[rows.to(W.device)].to(loaded.model.device, torch.float32)
    release_pages()
    return sample


def _row_errors(W: Tensor, scheme: Scheme, dtype: torch.dtype) -> Tensor:
    return search_qparams(W, W.new_ones(W.shape[1]), scheme, dtype).errors(W).square().sum((1, 2)).cpu()
