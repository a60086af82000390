"""Tune a whole block's rounding by gradient descent, so that its output comes closer to the original's.

The method says what is learned, and by which optimizer. This is the loop around that.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from qworkbench.grids import QuantizedWeight, Scheme
from qworkbench.hardware.process_group import process_group
from qworkbench.methods.common.block_edit import BlockEdit
from qworkbench.methods.common.method import TuningMethod
from qworkbench.methods.common.ranges import Fit
from qworkbench.models.structure.blocks import Layer
from qworkbench.models.structure.catcher import Call
from qworkbench.models.structure.folds import Fold
from qworkbench.pipeline.fake_quant import unrounded


@dataclass(frozen=True)
class Example:
    """One batch: the stream entering the block in the quantized model, and leaving it in the original.

    `pull` is the weight of its loss.
    """

    call: Call
    entering: Tensor
    wanted: Tensor
    pull: float = 1.0


class Tuner:
    """`edit` holds the block's weights before rounding, and `start` the solver's answer to improve on."""

    def __init__(
        self,
        method: TuningMethod,
        edit: BlockEdit,
        start: Mapping[Layer, QuantizedWeight],
        folds: Sequence[Fold],
        fit_of: Callable[[Layer, Scheme], Fit],
    ) -> None:
        self._method = method
        self._edit = edit
        self._start = start
        self._learned = {}
        for layer, weight in start.items():
            fit = fit_of(layer, weight.qparams.scheme)
            self._learned[layer] = method.learner(edit.weight(layer), weight, fit)
        self._log_scales = {
            fold: torch.zeros_like(fold.rows, dtype=torch.float32, requires_grad=True)
            for fold in (folds if method.transforms else ())
        }

    def tune(
        self, examples: Sequence[Example], tick: Callable[[float], None]
    ) -> tuple[BlockEdit, Mapping[Layer, QuantizedWeight]]:
        """The block with any learned scales folded in, and its weights. If tuning did not help, the start's."""
        if self._method.augments:
            examples = [self._augmented(example) for example in examples]
        steps = self._method.steps
        parameters = [parameter for learned in self._learned.values() for parameter in learned.parameters]
        optimizer = self._method.optimizer(parameters, [*self._log_scales.values()])
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
        generator = torch.Generator().manual_seed(self._method.seed)
        count = math.ceil(self._method.windows_per_step / len(examples[0].entering))

        for step in range(steps):
            chosen = torch.randperm(len(examples), generator=generator)[:count].tolist()
            optimizer.zero_grad()
            self._backpropagate([examples[index] for index in chosen], partial(tick, step / steps))
            for parameter in (*parameters, *self._log_scales.values()):
                if parameter.grad is not None:
                    parameter.grad = process_group().sum(parameter.grad) / process_group().size
            optimizer.step()
            schedule.step()

        folded = self._folded()
        tuned = {}
        for layer, learned in self._learned.items():
            _, qparams, levels = learned(folded.weight(layer))
            tuned[layer] = qparams.weight(levels)
        if _loss(folded, tuned, examples) < _loss(self._edit, self._start, examples):
            return folded, tuned
        return self._edit, self._start

    def _augmented(self, example: Example) -> Example:
        """Aim also at what the float block makes of this input. Two squared errors pull twice, towards their mean."""
        with unrounded(self._edit.module):
            own = self._edit.run(example.call, example.entering)
        return replace(example, wanted=(example.wanted + own) / 2, pull=2.0)

    def _folded(self) -> BlockEdit:
        edit = self._edit.copy()
        for fold, log_scales in self._log_scales.items():
            edit.fold(fold, fold.share(log_scales).exp())
        return edit

    @torch.enable_grad()
    def _backpropagate(self, examples: Sequence[Example], tick: Callable[[], None]) -> None:
        """The weights are rounded once, and the batches' gradients are summed on them before going further back."""
        edit = self._folded()
        for layer, learned in self._learned.items():
            edit.set_weight(layer, learned(edit.weight(layer))[0])
        soft = {name: tensor for name, tensor in edit.tensors.items() if tensor.requires_grad}
        edit.tensors |= {name: tensor.detach().requires_grad_() for name, tensor in soft.items()}
        for example in examples:
            tick()
            # Summed over channels, so that half precision does not flush the gradients to zero.
            found = edit.run(example.call, example.entering).float()
            (F.mse_loss(found, example.wanted.float()) * found.shape[-1] * example.pull).backward()
        torch.autograd.backward(list(soft.values()), [edit.tensors[name].grad for name in soft])


def _loss(edit: BlockEdit, weights: Mapping[Layer, QuantizedWeight], examples: Sequence[Example]) -> float:
    edit = edit.copy()
    for layer, weight in weights.items():
        edit.set_weight(layer, weight.dequantize())
    own = sum(float((edit.run(each.call, each.entering) - each.wanted).float().square().sum()) for each in examples)
    return float(process_group().sum(torch.tensor(own, dtype=torch.float64)))
