"""What one layer of the original is given, summed up so that it can be quantized again and again by itself."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from qworkbench.core.display import ORIGINAL
from qworkbench.core.progress import OnProgress, Progress
from qworkbench.methods.common.hessian import HessianSum
from qworkbench.models.finite import non_finite_error
from qworkbench.models.hooks import input_of, rows
from qworkbench.models.linear import weight_of
from qworkbench.models.structure.blocks import Layer
from qworkbench.models.structure.catcher import BlockInputCatcher

# Outputs are solved independently, so a large layer is judged by as many of them as make this many weights.
MOST_WEIGHTS = 2**20


@dataclass(frozen=True, eq=False)
class LayerInputs:
    """H and each channel's mean and largest magnitude, from `tokens` calibration tokens; and held-out inputs."""

    H: Tensor
    magnitudes: Tensor
    peaks: Tensor
    tokens: int
    held_out: Tensor

    @cached_property
    def spectrum(self) -> Tensor:
        """H's eigenvalues, largest first."""
        return torch.linalg.eigvalsh(self.H.cpu()).flip(0).clamp(min=0) / self.tokens


def inputs_of(model: PreTrainedModel, layer: Layer, windows: Sequence[Sequence[int]]) -> Iterator[Tensor]:
    """(tokens, inputs) for each window. The model is run only as far as the layer."""
    catcher = BlockInputCatcher(model)
    for window in windows:
        ids = torch.tensor([window])
        X = rows(input_of(catcher.model.get_submodule(layer.name), partial(catcher.final_stream, ids))).to(model.device)
        if not X.isfinite().all():
            raise non_finite_error(ORIGINAL, model, ids)
        yield X


def gather_inputs(
    model: PreTrainedModel,
    layer: Layer,
    calibration: Sequence[Sequence[int]],
    held_out: Sequence[Sequence[int]],
    report: OnProgress,
) -> LayerInputs:
    hessian, magnitudes, peaks, kept = HessianSum(layer.inputs, model.device), [], [], []
    for done, X in enumerate(inputs_of(model, layer, [*calibration, *held_out])):
        if done < len(calibration):
            hessian.add(X)
            magnitudes.append(X.abs().sum(0))
            peaks.append(X.abs().amax(0))
        else:
            kept.append(X)
        report(Progress("Reading", done + 1, len(calibration) + len(held_out), "samples"))
    tokens = sum(map(len, calibration))
    return LayerInputs(
        hessian.total(), torch.stack(magnitudes).sum(0) / tokens, torch.stack(peaks).amax(0), tokens, torch.cat(kept)
    )


def some_rows(W: Tensor, most: int) -> Tensor:
    """Up to `most` rows, spread evenly."""
    return W[:: -(-len(W) // most)]


def sampled_weight(model: PreTrainedModel, layer: Layer) -> Tensor:
    W = some_rows(weight_of(model.get_submodule(layer.name)), max(16, MOST_WEIGHTS // layer.inputs))
    return W.to(model.device).float()
