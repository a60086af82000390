"""One backward pass through the original, to learn how an error at each layer's output would reach the logits.

The gradient of KL from the original is 0 at the original, so the harm of a small error lies in the second
derivative. At the logits that is diag(p) − p pᵀ, for the predicted probabilities p. So we send back a random
vector that has just that covariance. Its gradient D at a layer's output then has the second derivative there
as its own covariance. No labels are needed, and the noise is far less than a sampled label's would be.
"""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from qworkbench.hardware.process_group import process_group
from qworkbench.methods.common.hessian import HessianSum
from qworkbench.models.hooks import rows, watching
from qworkbench.models.loaded import shared_copy
from qworkbench.models.structure.bases import Bases
from qworkbench.models.structure.blocks import Layer, Structure
from qworkbench.pipeline.solve import finite

# One random vector makes a noisy weight, so no token counts for more than this many average ones.
HEAVIEST_TOKEN = 8.0
LOGIT_ROWS = 128


def mixed_linearly(structure: Structure) -> set[str]:
    """The layers whose outputs can make up for one another: the attention's, and those that end a branch.

    Each hidden unit of the MLP goes through its own switch, so which errors cancel differs from token to token.
    """
    return {
        layer.name
        for block in structure.blocks
        for linear_group in block.linear_groups
        for layer in linear_group.layers
        if linear_group.branch or layer.projection.startswith(f"{block.attention}.")
    }


@torch.enable_grad()
def trace_back(model: PreTrainedModel, window: Tensor, generator: torch.Generator) -> None:
    """Run a window forward and the random vector back. To get a layer's D, put a hook on its output."""

    def start(module: torch.nn.Module, args: Any, output: Tensor) -> Tensor:
        return output.detach().requires_grad_().clone()  # some families go on to change it in place

    ids = window[None]
    with model.get_input_embeddings().register_forward_hook(start):
        logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[0]
    logits.backward(torch.cat([_probe(some, generator) for some in logits.detach().split(LOGIT_ROWS)]))


def _probe(logits: Tensor, generator: torch.Generator) -> Tensor:
    p = logits.float().softmax(-1)
    signs = torch.randint(2, p.shape, generator=generator, dtype=torch.int8).to(p.device) * 2 - 1
    probe = p.sqrt() * signs
    return (probe - p * probe.sum(-1, keepdim=True)).to(logits.dtype)


class Guidance:
    """For each layer that is named: how much each calibration token matters, and how its outputs' errors add up."""

    def __init__(
        self, model: PreTrainedModel, structure: Structure, names: Collection[str], tokens: int, seed: int
    ) -> None:
        self._model = shared_copy(model, for_gradients=True)
        self._generator = torch.Generator().manual_seed(seed)
        # Made beforehand: small tensors kept from amid a backward pass would stop its memory from being used again.
        self._energies = {name: torch.zeros(tokens, device=model.device, dtype=torch.float32) for name in names}
        self._traced = 0
        self._curvatures = {
            name: HessianSum(structure.dense_layers[name].outputs, model.device)
            for name in mixed_linearly(structure).intersection(names)
        }

    def add(self, window: Tensor) -> None:
        """Trace one window of token ids. Windows must come in the order in which the batches hold them."""

        def observe(name: str, given: Tensor, output: Any) -> None:
            output.register_hook(partial(self._record, name))

        with watching({name: self._model.get_submodule(name) for name in self._energies}, observe):
            trace_back(self._model, window, self._generator)
        self._traced += len(window)

    def token_weights(self, layers: Sequence[Layer]) -> Tensor:
        """One for each calibration token, for layers that share an input. Their mean is about 1."""
        energy = torch.stack([self._energies[layer.name] for layer in layers]).sum(0)
        finite(energy, f"The gradient at {layers[0].name}")
        mean = process_group().sum(energy.sum()) / process_group().sum(energy.new_tensor(len(energy)))
        return (energy / mean).clamp(max=HEAVIEST_TOKEN) if mean else torch.ones_like(energy)

    def curvatures(self, layers: Sequence[Layer], bases: Bases) -> dict[Layer, Tensor]:
        """DᵀD for those layers that have one, in the basis that transforms have given their outputs."""
        found = {}
        for layer in layers:
            if layer.name in self._curvatures:
                basis = bases.output(layer.name)
                found[layer] = basis.reader(basis.reader(process_group().sum(self._curvatures[layer.name].total())).T)
        return found

    def forget(self, layers: Sequence[Layer]) -> None:
        for layer in layers:
            self._energies.pop(layer.name, None)
            self._curvatures.pop(layer.name, None)

    def _record(self, name: str, gradient: Tensor) -> None:
        D = rows(gradient).to(self._model.device)
        energy = D.square().sum(1)
        self._energies[name][self._traced : self._traced + len(energy)] = energy
        if name in self._curvatures:
            # The tokens' weights go into H, so here each counts only by the root of its own.
            self._curvatures[name].add(D / energy.clamp(min=1e-30).pow(0.25)[:, None])
