"""What a model is made of, found by watching a few tokens go through it. No family is named here."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from qworkbench.errors import ModelError, SettingError, choices, some
from qworkbench.models.hooks import first, watching
from qworkbench.models.linear import bias_of, is_conv1d, is_linear, weight_of
from qworkbench.models.shell import Shell, block_paths
from qworkbench.recipe import matches

PROBE_TOKENS = 8


@dataclass(frozen=True)
class Layer:
    """`name` is its path in the model, and `projection` its path in its block.

    `end` is "embeddings" or "head" for those two, which lie outside the blocks.
    """

    name: str
    projection: str
    outputs: int
    inputs: int
    conv1d: bool
    end: str | None = None


@dataclass(frozen=True)
class Branch:
    """A child of a block, such as its attention. It returns a tensor, or one with `extra_outputs` after it."""

    name: str
    extra_outputs: int | None


@dataclass(frozen=True)
class Stage:
    """Layers that read one input, such as q, k and v. They share a Hessian, and are solved together.

    ends: the branch whose output is simply this stage's, if there is one.
    writes_stream: whether that output is added to the residual stream as it is.
    norm: the norm whose output is this stage's input, if there is one.
    """

    layers: tuple[Layer, ...]
    norm: str | None = None
    ends: Branch | None = None
    writes_stream: bool = False


@dataclass(frozen=True)
class Block:
    """`stages` are in the order in which they run."""

    path: str
    stages: tuple[Stage, ...]

    @property
    def layers(self) -> list[Layer]:
        return [layer for stage in self.stages for layer in stage.layers]

    @property
    def attention(self) -> str:
        """The child of the block that holds its first stage."""
        return self.stages[0].layers[0].projection.split(".")[0]


@dataclass(frozen=True)
class Structure:
    """`unsupported` names the weight matrices in blocks that cannot be quantized, such as routed experts."""

    blocks: tuple[Block, ...]
    unsupported: tuple[str, ...]
    width: int
    head_size: int

    @cached_property
    def layers(self) -> dict[str, Layer]:
        return {layer.name: layer for block in self.blocks for layer in block.layers}

    @cached_property
    def layout(self) -> tuple[dict[str, str], ...]:
        return tuple({layer.projection: layer.name for layer in block.layers} for block in self.blocks)

    def layer(self, pattern: str) -> Layer:
        """The one layer that a name or a pattern stands for."""
        names = [name for name in self.layers if matches(str(pattern), name)]
        if not names:
            raise SettingError(f"There is no layer {pattern!r}.", choices(pattern, self.layers))
        if len(names) > 1:
            raise SettingError(f"{pattern!r} matches {len(names)} layers.", f"Name one: {some(names)}.")
        return self.layers[names[0]]

    @property
    def widest_input(self) -> int:
        return max((layer.inputs for layer in self.layers.values()), default=self.width)


Seen = Mapping[str, list[tuple[Tensor, Any]]]  # by module name: the input and output of each call


@torch.no_grad()
def find_structure(model: PreTrainedModel) -> Structure:
    shell = Shell(model)
    check_causal(shell)
    ids = torch.arange(PROBE_TOKENS)[None]
    stream, calls = shell.enter(ids)
    blocks, unsupported = [], []
    for path, module, call in zip(block_paths(model), shell.blocks, calls, strict=True):
        seen: dict[str, list[tuple[Tensor, Any]]] = {}

        def observe(name: str, given: Tensor, output: Any, seen: Any = seen, block: nn.Module = module) -> None:
            # Some families add to a branch's output in place. A norm's is kept itself, to be recognised later.
            if isinstance(output, Tensor) and not _has_gain(block.get_submodule(name)):
                output = output.clone()
            seen.setdefault(name, []).append((given, output))

        with watching(dict(module.named_modules()), observe):
            after = call(module, stream)
        block = Block(path, _mark_writers(_stages(path, module, seen), seen, stream, after))
        blocks.append(block)
        unsupported += _other_matrices(block, module)
        stream = after

    if not _agree(stream, shell.final_stream(ids), stream.abs().amax()):
        raise ModelError(
            f"The blocks of {type(model).__name__} pass more than the residual stream to one another, "
            "so they cannot be quantized one at a time.",
            "Choose another model.",
        )
    config, width = model.config.get_text_config(), stream.shape[-1]
    head_size = getattr(config, "head_dim", None) or width // (getattr(config, "num_attention_heads", None) or 1)
    return Structure(tuple(blocks), tuple(unsupported), width, head_size)


def check_causal(shell: Shell) -> None:
    """transformers will build BERT as a causal model, though it reads ahead, and its perplexity then means nothing."""
    one, other = (shell.final_stream(torch.tensor([[2, 3, *ending]]))[:, :2] for ending in ([4, 5], [6, 7]))
    if not _agree(one, other, 8 * one.abs().amax(-1, keepdim=True)):
        raise ModelError(
            f"{type(shell.model).__name__} looks at later tokens, so it is not a causal language model.",
            "Choose a decoder, such as Llama, Qwen2 or GPT-2.",
        )


def _stages(path: str, block: nn.Module, seen: Seen) -> list[Stage]:
    readers: dict[int, list[Layer]] = {}
    for name, calls in seen.items():
        module, given = block.get_submodule(name), calls[0][0]
        # An expert sees only some tokens, and a different set in each model.
        if is_linear(module) and len(calls) == 1 and given.shape[:-1].numel() == PROBE_TOKENS:
            if not _is_plain_product(module, *calls[0]):
                continue
            outputs, inputs = weight_of(module).shape
            layer = Layer(f"{path}.{name}", name, outputs, inputs, is_conv1d(module))
            readers.setdefault(id(given), []).append(layer)
    norms = {id(calls[0][1]): name for name, calls in seen.items() if _has_gain(block.get_submodule(name))}
    return [Stage(tuple(layers), norms.get(key), _branch_ended_by(layers, seen)) for key, layers in readers.items()]


def _is_plain_product(module: nn.Module, given: Tensor, output: Any) -> bool:
    """Some subclasses of Linear only spell the product differently. Others, such as routers, do more."""
    if type(module).forward in (nn.Linear.forward, Conv1D.forward):
        return True
    expected = nn.functional.linear(given, weight_of(module), bias_of(module))
    return (
        isinstance(output, Tensor) and output.shape == expected.shape and _agree(expected, output, output.abs().amax())
    )


def _has_gain(module: nn.Module) -> bool:
    weight = getattr(module, "weight", None)
    return isinstance(weight, nn.Parameter) and weight.dim() == 1


def _branch_ended_by(layers: list[Layer], seen: Seen) -> Branch | None:
    name = layers[0].projection.split(".")[0]
    if len(layers) > 1 or len(seen.get(name, ())) != 1:
        return None
    returned, output = seen[name][0][1], seen[layers[0].projection][0][1]
    if first(returned).shape != output.shape or not _agree(first(returned), output, 0):
        return None
    return Branch(name, None if isinstance(returned, Tensor) else len(returned) - 1)


def _mark_writers(stages: list[Stage], seen: Seen, before: Tensor, after: Tensor) -> tuple[Stage, ...]:
    """Mark the stages that end branches, if the block's output really is its input plus theirs."""
    ends = [stage for stage in stages if stage.ends and stage.layers[0].outputs == before.shape[-1]]
    terms = [before, *(seen[stage.layers[0].projection][0][1].reshape(before.shape) for stage in ends)]
    stacked = torch.stack(terms).float()
    if not _agree(stacked.sum(0), after, stacked.abs().sum(0)):
        return tuple(stages)
    return tuple(replace(stage, writes_stream=stage in ends) for stage in stages)


def _agree(ours: Tensor, theirs: Tensor, scale: Tensor | float) -> bool:
    """Equal but for rounding at the size `scale`. NaNs pass: the job reports those, with the layer's name."""
    return not ((ours.float() - theirs.float()).abs() > 4 * torch.finfo(theirs.dtype).eps * scale).any()


def _other_matrices(block: Block, module: nn.Module) -> list[str]:
    """Linear layers that fit no stage, and stacks of experts. Routers and convolutions are small, and stay float."""
    known = {layer.projection for layer in block.layers}
    return [
        f"{block.path}.{name}"
        for name, child in module.named_modules()
        if name not in known
        and (is_linear(child) or any(p.dim() == 3 and min(p.shape) > 1 for p in child.parameters(recurse=False)))
    ]
