"""How large each layer's input channels are, summed one calibration window at a time."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from qworkbench.core.display import ORIGINAL
from qworkbench.core.progress import OnProgress, Progress
from qworkbench.data.calibration_set import Activations, Calibration, ChannelSizes
from qworkbench.models.finite import non_finite_error
from qworkbench.models.hooks import rows, watching
from qworkbench.models.structure.blocks import Structure
from qworkbench.models.structure.catcher import BlockInputCatcher


class ActivationMeter:
    def __init__(self, model: PreTrainedModel, structure: Structure, calibration: Calibration) -> None:
        self.samples = 0
        self._tokens = 0
        self._catcher = BlockInputCatcher(model)
        self._structure = structure
        self._calibration = calibration
        self._linear_groups = {
            linear_group.layers[0].name: linear_group
            for block in structure.blocks
            for linear_group in block.linear_groups
        }
        self._sizes: dict[str, ChannelSizes] = {}

    def advance_to(self, samples: int, report: OnProgress) -> Activations:
        while self.samples < samples:
            self._add(self._calibration.windows[self.samples])
            report(Progress("Reading", self.samples, samples, "samples"))
        return Activations(
            text=self._calibration.text,
            samples=self.samples,
            total_samples=len(self._calibration.windows),
            tokens=self._tokens,
            blocks=self._structure.layout,
            layers={
                layer.name: self._sizes[name]
                for name, linear_group in self._linear_groups.items()
                for layer in linear_group.layers
            },
        )

    def _add(self, window: tuple[int, ...]) -> None:
        sizes = {}

        def observe(name: str, given: Tensor, output: Any) -> None:
            X = rows(given)
            mean_square, peak = X.square().mean(0).cpu().numpy(), X.abs().amax(0).cpu().numpy()
            sizes[name] = self._merged(self._sizes.get(name), mean_square, peak, len(X))

        ids = torch.tensor([window])
        with watching({name: self._catcher.model.get_submodule(name) for name in self._linear_groups}, observe):
            if not self._catcher.final_stream(ids).isfinite().all():
                raise non_finite_error(ORIGINAL, self._catcher.model, ids)
        # Changed only now, so that an interrupted window counts for nothing.
        self._sizes, self._tokens, self.samples = sizes, self._tokens + len(window), self.samples + 1

    def _merged(self, old: ChannelSizes | None, mean_square: np.ndarray, peak: np.ndarray, tokens: int) -> ChannelSizes:
        if old is None:
            return ChannelSizes(np.sqrt(mean_square), peak, ())
        rms = np.sqrt((old.rms**2 * self._tokens + mean_square * tokens) / (self._tokens + tokens))
        change = float(np.linalg.norm(rms - old.rms) / (np.linalg.norm(rms) or 1))
        return ChannelSizes(rms, np.maximum(old.peak, peak), (*old.changes, change))
