"""Open one layer: its weights against the grid, and where among its input channels the error lies."""

from functools import partial

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from qworkbench.errors import SettingError, choices, some
from qworkbench.measure.layer_errors import counterpart, weight_error
from qworkbench.models.hooks import input_of, rows
from qworkbench.models.shell import Shell, batches
from qworkbench.models.structure import Layer, Structure
from qworkbench.recipe import matches
from qworkbench.results.layers import LayerDetail
from qworkbench.runtime.packed_linear import PackedLinear, effective_weight
from qworkbench.text.evaluation import Evaluation

BINS = 160


@torch.no_grad()
def describe_layer(
    original: PreTrainedModel,
    variant: PreTrainedModel,
    structure: Structure,
    pattern: str,
    text: Evaluation,
    name: str,
    colour: int,
) -> LayerDetail:
    layer = _one_layer(structure, pattern)
    module = counterpart(variant, layer, name)
    W, rounded = effective_weight(original.get_submodule(layer.name)).cpu(), effective_weight(module).cpu()
    activation = _channel_sizes(original, layer, text).cpu()

    scheme, values, group = None, W, layer.inputs
    levels = group_levels = torch.empty(0)
    span = None
    if isinstance(module, PackedLinear):
        grid, scheme = module.quantized_weight().grid, module.scheme
        scales, zeros = grid.scales.float().cpu(), grid.zero_codes().cpu()
        middle, group = 2 ** (scheme.bits - 1), scheme.group_size or layer.inputs
        # Measured from the middle code, so that groups with different zero points line up too.
        values = grid.grouped(W) / scales[..., None] + (zeros - middle)[..., None]
        levels = torch.arange(-middle, middle).float()
        group_levels = (levels + middle - zeros[0, 0]) * scales[0, 0]
        span = (-1.25 * middle - 0.5, 1.25 * middle - 0.5)
        values = values.clamp(*span)  # the outermost bins take whatever is clipped further still
    counts, edges = np.histogram(values.numpy(), BINS, span)

    return LayerDetail(
        variant=name,
        colour=colour,
        layer=layer.name,
        shape=(layer.outputs, layer.inputs),
        scheme=scheme,
        edges=edges,
        counts=counts,
        levels=levels.numpy(),
        group=W[0, :group].numpy().copy(),
        rounded_group=rounded[0, :group].numpy().copy(),
        group_levels=group_levels.numpy(),
        activation=activation.numpy(),
        channel_error=((W - rounded).square().mean(0).sqrt() * activation).numpy(),
        weight_error=weight_error(module, original.get_submodule(layer.name)),
        text=text.protocol.text,
        text_hash=text.protocol.text_hash,
    )


def _one_layer(structure: Structure, pattern: str) -> Layer:
    names = [name for name in structure.layers if matches(str(pattern), name)]
    if not names:
        raise SettingError(f"There is no layer {pattern!r}.", choices(pattern, structure.layers))
    if len(names) > 1:
        raise SettingError(f"{pattern!r} matches {len(names)} layers.", f"Name one: {some(names)}.")
    return structure.layers[names[0]]


def _channel_sizes(model: PreTrainedModel, layer: Layer, text: Evaluation) -> Tensor:
    shell = Shell(model)
    reader = shell.model.get_submodule(layer.name)
    ids = batches([window.ids for window in text.windows], model.device)
    X = torch.cat([rows(input_of(reader, partial(shell.final_stream, batch))) for batch in ids])
    return X.square().mean(0).sqrt()
