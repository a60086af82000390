"""GPTQ lets later columns make up for earlier ones. This lets later *rows* do so too.

A layer's outputs are not judged one by one: the rest of the model mixes them, so an error in one can cancel
an error in another. With D the gradient of the model's loss at the layer's output, and F = DᵀD, the loss
caused by an error E in the weights is about tr(Eᵀ F E H). That view is YAQA's (Tseng et al., 2025).

We solve the rows in a few parts. With F = R Rᵀ for an upper triangular R, part p aims at

    W_p + R_pp⁻ᵀ Σ_{k<p} R_kpᵀ E_k,

which is GPTQ's rule again, down the rows.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from qworkbench.core.progress import OnProgress, Progress
from qworkbench.data.chats import has_template
from qworkbench.grids import QuantizedWeight
from qworkbench.hardware.memory_maps import spilled
from qworkbench.hardware.process_group import process_group
from qworkbench.inference.self_calibration import chat_opening, write_windows
from qworkbench.methods.common.gradients import trace_back
from qworkbench.methods.common.hessian import HessianSum
from qworkbench.methods.common.method import METHODS, seed_setting, setting
from qworkbench.methods.common.problem import LayerProblem
from qworkbench.methods.corrected import Corrected
from qworkbench.models.finite import finite
from qworkbench.models.hooks import rows
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.offload import copies_blocks
from qworkbench.models.structure.bases import Bases
from qworkbench.models.structure.blocks import Block, Layer, Structure

# Rows in one part cannot help each other, which leaves one pair in eight unused. Each part costs a loop over columns.
PARTS = 8
# One random vector makes a noisy weight, so no token counts for more than this many average ones.
HEAVIEST_TOKEN = 8.0


@METHODS.add
@dataclass(frozen=True)
class Guided(Corrected):
    name = "guided"
    summary = "The corrected method, with each error weighed by how much it changes the model's predictions"
    paper = "Tseng et al., 2025"
    traces = True

    output_damping: float = setting(
        0.5, "Row damping", "output_damping: the larger it is, the less one row makes up for another"
    )
    own_tokens: int = setting(0, "Own tokens", "How much more calibration text the model writes for itself")
    seed: int = seed_setting()

    def in_turn(self, problem: LayerProblem, W: Tensor, solve: Callable[[Tensor], QuantizedWeight]) -> QuantizedWeight:
        known = problem.statistics.curvatures if problem.statistics else {}
        if any(layer not in known for layer in problem.layers):
            return solve(W)
        return solve_in_parts(W, [known[layer] for layer in problem.layers], self.output_damping, solve)

    def guidance(
        self, model: PreTrainedModel, structure: Structure, names: list[str], windows: list[Tensor], report: OnProgress
    ) -> "Guidance":
        return Guidance(model, structure, names, windows, self.seed, report)

    @property
    def extra_tokens(self) -> int:
        return self.own_tokens

    def extra_windows(self, original: LoadedModel, windows: Sequence[Sequence[int]], report: OnProgress) -> list[Any]:
        def tick(tokens: int) -> None:
            report(Progress("Writing text", min(tokens, self.own_tokens), self.own_tokens, "tokens"))

        return write_windows(original, windows, self.own_tokens, self.seed, tick) if self.own_tokens else []

    def notices(self, loaded: LoadedModel, structure: Structure) -> Iterator[str]:
        if self.own_tokens and has_template(loaded.tokenizer) and not chat_opening(loaded):
            yield "The model will write no chats of its own: its template fails, or has too long an opening."

    def memory(self, loaded: LoadedModel, structure: Structure, window: int) -> int:
        """The curvatures. Those of a streamed model wait on disk, but for one block's."""
        return (max if copies_blocks(loaded.model) else sum)(self.kept_bytes(structure))

    def kept_bytes(self, structure: Structure) -> list[int]:
        return [sum(4 * size**2 for size in dict(curvatures_in(block).values()).values()) for block in structure.blocks]


def solve_in_parts(
    W: Tensor, curvatures: Sequence[Tensor], damping: float, solve: Callable[[Tensor], QuantizedWeight]
) -> QuantizedWeight:
    """W is some layers, stacked, and `curvatures` has the F of each. `solve` quantizes any of its rows.

    F is estimated from few tokens, so `damping` times its own diagonal is added to it.
    """
    layers = [_Rows(own, F, damping) for own, F in zip(W.split([len(F) for F in curvatures]), curvatures, strict=True)]
    solved = []
    for part in range(PARTS):
        aims = [layer.aim(part) for layer in layers]
        sizes = [len(aim) for aim in aims]
        if any(sizes):
            solved.append(solve(torch.cat(aims)))
            for layer, rounded in zip(layers, solved[-1].dequantize().split(sizes), strict=True):
                layer.record(part, rounded)

    numbers = torch.arange(len(W), device=W.device).split([len(F) for F in curvatures])
    visited = [
        own[layer.order[layer.part(p)]] for p in range(PARTS) for own, layer in zip(numbers, layers, strict=True)
    ]
    return QuantizedWeight.stacked(solved).rows(torch.cat(visited).argsort())


class _Rows:
    """One layer's rows, with the most sensitive first, while others can still make up for them."""

    def __init__(self, W: Tensor, F: Tensor, damping: float) -> None:
        self.order = (F.diagonal() * W.square().sum(1)).argsort(descending=True, stable=True)
        self._W = W[self.order]
        self._errors = torch.zeros_like(W)
        # As in `hessian.factor`, reversing before and after Cholesky gives an upper triangle.
        backwards = self.order.flip(0)
        matrix = F[backwards][:, backwards] / F.diagonal().mean().clamp(min=1e-30)
        # The small constant gives a pivot to an output that the loss does not depend on at all.
        matrix.diagonal().mul_(1 + damping).add_(1e-3)
        self._R = torch.linalg.cholesky(matrix).flip(0, 1)

    def part(self, index: int) -> slice:
        return slice(index * len(self._W) // PARTS, (index + 1) * len(self._W) // PARTS)

    def aim(self, index: int) -> Tensor:
        own, R = self.part(index), self._R
        pushed = R[: own.start, own].T @ self._errors[: own.start]
        return self._W[own] + torch.linalg.solve_triangular(R[own, own].T, pushed, upper=False)

    def record(self, index: int, rounded: Tensor) -> None:
        self._errors[self.part(index)] = self._W[self.part(index)] - rounded


def curvatures_in(block: Block) -> dict[str, tuple[str, int]]:
    """The layers whose outputs can make up for one another: the attention's, and those that end a branch.

    Each hidden unit of the MLP goes through its own switch, so which errors cancel differs from token to token.
    Each layer comes with the name and the size of its curvature. A block's experts all write to one place, and each
    sees few tokens, so they share one.
    """
    own = {
        layer.name: (layer.name, layer.outputs)
        for group in block.linear_groups
        for layer in group.layers
        if group.branch or layer.projection.startswith(f"{block.attention}.")
    }
    last = [layer for group in block.routed[-1] for layer in group.layers] if len(block.routed) > 1 else []
    return own | {layer.name: (f"{block.path}.experts", layer.outputs) for layer in last}


class Guidance:
    """For each layer that is named: how much each calibration token matters, and how its outputs' errors add up.

    `windows` must be in the order in which the batches hold them. An expert's tokens are not weighed, since the
    quantized model sends it others than the original does.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        structure: Structure,
        names: Collection[str],
        windows: Sequence[Tensor],
        seed: int,
        report: OnProgress,
    ) -> None:
        self._device, self._starts, wanted = model.device, [0, *accumulate(map(len, windows))], {*names}
        # Made beforehand: small tensors kept from amid a backward pass would stop its memory from being used again.
        self._energies = {
            name: torch.zeros(self._starts[-1], device=model.device, dtype=torch.float32)
            for name in names
            if name in structure.dense_layers
        }
        self._places = {n: at for block in structure.blocks for n, at in curvatures_in(block).items() if n in wanted}
        whole = {} if copies_blocks(model) else dict(self._places.values())
        self._sums = {key: HessianSum(size, model.device) for key, size in whole.items()}
        self._curvatures: dict[str, Tensor] = {}

        def observe(name: str, number: int, args: Any, kwargs: Any, output: Tensor) -> None:
            output.register_hook(partial(self._record, name, number))

        trace_back(model, windows, seed, self._energies | self._places, observe, report, self._spill)
        self._curvatures |= {key: each.total() for key, each in self._sums.items()}
        self._sums = {}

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
            if layer.name in self._places:
                basis, F = bases.output(layer.name), self._curvatures[self._places[layer.name][0]].to(self._device)
                found[layer] = basis.reader(basis.reader(process_group().sum(F)).T)
        return found

    def forget(self, layers: Sequence[Layer]) -> None:
        for layer in layers:
            self._energies.pop(layer.name, None)
            self._curvatures.pop(self._places.get(layer.name, ("", 0))[0], None)

    def _record(self, name: str, number: int, gradient: Tensor) -> None:
        D = rows(gradient).to(self._device)
        energy = D.square().sum(1)
        if name in self._energies:
            self._energies[name][self._starts[number] : self._starts[number] + len(energy)] = energy
        if name in self._places:
            # The tokens' weights go into H, so here each counts only by the root of its own.
            self._sum(*self._places[name]).add(D / energy.clamp(min=1e-30).pow(0.25)[:, None])

    def _sum(self, key: str, size: int) -> HessianSum:
        if key not in self._sums:
            self._sums[key] = HessianSum(size, self._device)
        return self._sums[key]

    def _spill(self, path: str) -> None:
        """A streamed block's curvatures wait on disk until it is solved."""
        own = {key: size for key, size in self._places.values() if key.startswith(f"{path}.")}
        self._curvatures |= zip(own, spilled([self._sum(*each).total() for each in own.items()]), strict=True)
        self._sums = {}
