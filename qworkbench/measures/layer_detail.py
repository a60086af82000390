"""Open one layer: its weights against the grid, and where among its input channels the error lies."""

from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from qworkbench.data.evaluation import Evaluation
from qworkbench.layers.packed_linear import PackedLinear, effective_weight
from qworkbench.measures.layer_errors import bases_of, counterpart, input_basis, unrounded_weight, weight_error
from qworkbench.measures.layer_inputs import inputs_of
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.structure.blocks import Layer
from qworkbench.results.layers import LayerDetail

BINS = 160


@torch.no_grad()
def describe_layer(
    original: PreTrainedModel,
    variant: LoadedModel,
    layer: Layer,
    text: Evaluation,
    name: str,
    colour: int,
) -> LayerDetail:
    module, bases = counterpart(variant.model, layer, name), bases_of(variant, name)
    W, rounded = unrounded_weight(original, module, layer, bases).cpu(), effective_weight(module).cpu()
    X = torch.cat(list(inputs_of(original, layer, [window.ids for window in text.windows])))
    activation = input_basis(module, layer, bases).apply(X).square().mean(0).sqrt().cpu()

    scheme, values, group = None, W, layer.inputs
    levels = group_levels = W.new_empty(0)
    span = None
    order: Any = slice(None)  # the inputs, group by group
    if isinstance(module, PackedLinear):
        order = order if module.order is None else module.order.cpu()
        qparams, scheme = module.quantized_weight().qparams, module.scheme
        group, sizes, zeros = scheme.group_size or layer.inputs, qparams.sizes.cpu(), qparams.zero_codes.cpu()
        middle = W.new_tensor(2 ** (scheme.bits - 1))
        kind = scheme.kind.levels(scheme.bits, W.device)
        levels, group_levels = kind.listed(middle), kind.listed(zeros[0, 0]) * sizes[0, 0]
        # Measured from the middle code, so that groups with different zero points line up too.
        values = qparams.grouped(W[:, order]) / sizes[..., None] + (zeros - middle)[..., None]
        margin = 0.15 * float(levels[-1] - levels[0])
        span = (float(levels[0]) - margin, float(levels[-1]) + margin)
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
        group=W[0, order][:group].numpy().copy(),
        rounded_group=rounded[0, order][:group].numpy().copy(),
        group_levels=group_levels.numpy(),
        activation=activation.numpy(),
        channel_error=((W - rounded).square().mean(0).sqrt() * activation).numpy(),
        weight_error=weight_error(module, W),
        text=text.protocol.text,
        text_hash=text.protocol.text_hash,
    )
