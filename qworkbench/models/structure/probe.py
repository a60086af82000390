"""Find what a model is made of, by watching a few tokens go through it. No family is named here."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from qworkbench.core.errors import ModelError
from qworkbench.models.hooks import first, watching
from qworkbench.models.linear import bias_of, is_conv1d, is_linear, weight_of
from qworkbench.models.loaded import working_copy
from qworkbench.models.structure.blocks import (
    PROBE_TOKENS,
    STREAM_MIXERS,
    Block,
    Branch,
    Layer,
    LinearGroup,
    Structure,
    is_router_or_gate,
)
from qworkbench.models.structure.catcher import BlockInputCatcher, Call, block_paths
from qworkbench.models.structure.streams import shares_keys

_EXPERT = re.compile(r"experts\.(expert_)?\d+\.")
_LAST_IN_AN_EXPERT = ("down_proj", "w2", "fc2", "wo")


Seen = Mapping[str, list[tuple[Tensor, Any]]]  # by module name: the input and output of each call


@torch.no_grad()
def find_structure(model: PreTrainedModel) -> Structure:
    catcher = BlockInputCatcher(model)
    ids = torch.arange(PROBE_TOKENS)[None]
    stream, calls = catcher.enter(ids)
    if stream.shape[:-1] != ids.shape:
        raise ModelError(
            f"The blocks of {type(model).__name__} pass several residual streams to one another, in a layout that "
            "is not known here.",
            "Choose another model.",
        )
    check_causal(catcher)
    blocks, unsupported, tried, by_shape = [], [], stream, {}
    for index, (path, module, call) in enumerate(zip(block_paths(model), catcher.blocks, calls, strict=True)):
        shape = tuple(
            (name, type(part), shares_keys(part), *(p.shape for p in part.parameters(False)))
            for name, part in module.named_modules()
        )
        if index < catcher.trial_depth or shape not in by_shape:
            by_shape[shape], stream = _watch(path, module, call, stream)
        blocks.append(_at(path, by_shape[shape]))
        unsupported += _other_matrices(blocks[-1], module)
        tried = stream if index < catcher.trial_depth else tried
    if not _agree(tried, catcher.stream_after(ids, catcher.trial_depth), tried.abs().amax()):
        raise ModelError(
            f"The blocks of {type(model).__name__} pass more than the residual stream to one another, "
            "so they cannot be quantized one at a time.",
            "Choose another model.",
        )
    config, width = model.config.get_text_config(), stream.shape[-1]
    config = config.per_layer_config[0] if getattr(config, "is_heterogeneous", False) else config
    head_size = getattr(config, "head_dim", None) or width // (getattr(config, "num_attention_heads", None) or 1)
    return Structure(tuple(blocks), tuple(unsupported), width, head_size)


def check_causal(catcher: BlockInputCatcher) -> None:
    """transformers will build BERT as a causal model, though it reads ahead, and its perplexity then means nothing."""
    one, other = (
        catcher.stream_after(torch.tensor([[2, 3, *ending]]), catcher.trial_depth)[:, :2] for ending in ([4, 5], [6, 7])
    )
    # Later tokens change how an expert's inputs are batched, and depth magnifies what that does to the last digit.
    slack = max(32 * torch.finfo(one.dtype).eps, 1e-3) * one.abs().amax(-1, keepdim=True)
    if ((one.float() - other.float()).abs() > slack).any():
        raise ModelError(
            f"{type(catcher.model).__name__} looks at later tokens, so it is not a causal language model.",
            "Choose a decoder, such as Llama, Qwen2 or GPT-2.",
        )


def _watch(path: str, module: nn.Module, call: Call, stream: Tensor) -> tuple[Block, Tensor]:
    seen: dict[str, list[tuple[Tensor, Any]]] = {}

    def observe(name: str, given: Tensor, output: Any) -> None:
        # Some families add to a branch's output in place. A norm's is kept itself, to be recognised later.
        if isinstance(output, Tensor) and not _has_gain(module.get_submodule(name)):
            output = output.clone()
        seen.setdefault(name, []).append((given, output))

    module = working_copy(module, stream.device, stream.dtype)
    with watching({name: part for name, part in module.named_modules() if not _EXPERT.search(name)}, observe):
        after = call(module, stream)
    routed = _routed_linear_groups(path, module)
    sparse = {linear_group.layers[0].projection.split(".")[0] for wave in routed for linear_group in wave}
    block = Block(path, _mark_writers(_linear_groups(path, module, seen), sparse, seen, stream, after), routed)
    return replace(block, mixture=_mixture(block, module, seen, *sparse)) if len(sparse) == 1 else block, after


def _mixture(block: Block, module: nn.Module, seen: Seen, branch: str) -> tuple[LinearGroup, ...]:
    if branch not in seen or not any(linear_group.writes_stream for linear_group in block.linear_groups):
        return ()
    given = seen[branch][0][0]
    norm = next((n for n, calls in seen.items() if calls[0][1] is given and _has_gain(module.get_submodule(n))), None)
    inside = {name: module.get_submodule(name) for name in seen if name.startswith(f"{branch}.")}
    readers = [
        _layer(block.path, name, part)
        for name, part in inside.items()
        if hasattr(part, "weight") and part.get_parameter("weight").dim() == 2
        if torch.equal(seen[name][0][0].flatten(), given.flatten())
    ]
    shared = [layer for layer in block.layers if layer.projection in inside and layer not in readers]
    first_wave, second_wave = (
        [layer for linear_group in wave for layer in linear_group.layers] for wave in block.routed
    )
    if not norm or not readers:
        return ()
    return LinearGroup((*readers, *first_wave), norm), LinearGroup((*shared, *second_wave), writes_stream=True)


def _at(path: str, block: Block) -> Block:
    """The same structure, in another block."""

    def moved(linear_groups: tuple[LinearGroup, ...]) -> tuple[LinearGroup, ...]:
        return tuple(
            replace(
                linear_group,
                layers=tuple(replace(layer, name=f"{path}.{layer.projection}") for layer in linear_group.layers),
            )
            for linear_group in linear_groups
        )

    return Block(path, moved(block.linear_groups), tuple(map(moved, block.routed)), moved(block.mixture))


def _layer(path: str, name: str, module: nn.Module) -> Layer:
    outputs, inputs = weight_of(module).shape
    return Layer(f"{path}.{name}", name, outputs, inputs, is_conv1d(module))


def _routed_linear_groups(path: str, block: nn.Module) -> tuple[tuple[LinearGroup, ...], ...]:
    """A few tokens do not reach every expert, so these go by name."""
    waves: tuple[dict[str, list[Layer]], ...] = ({}, {})
    for name, module in block.named_modules():
        if type(module) is nn.Linear and _EXPERT.search(name):
            expert, _, own = name.rpartition(".")
            waves[own in _LAST_IN_AN_EXPERT].setdefault(expert, []).append(_layer(path, name, module))
    if not waves[1]:
        return ()
    return tuple(tuple(LinearGroup(tuple(layers)) for layers in wave.values()) for wave in waves)


def _linear_groups(path: str, block: nn.Module, seen: Seen) -> list[LinearGroup]:
    readers: dict[int, list[Layer]] = {}
    for name, calls in seen.items():
        module, given = block.get_submodule(name), calls[0][0]
        if is_linear(module) and len(calls) == 1 and given.shape[:-1].numel() == PROBE_TOKENS:
            mixes_streams = name.rpartition(".")[2] in STREAM_MIXERS
            if mixes_streams or not _is_plain_product(module, *calls[0]):
                continue
            readers.setdefault(id(given), []).append(_layer(path, name, module))
    norms = {id(calls[0][1]): name for name, calls in seen.items() if _has_gain(block.get_submodule(name))}
    return [
        LinearGroup(tuple(layers), norms.get(key), _branch_ended_by(block, layers, seen))
        for key, layers in readers.items()
    ]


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


def _branch_ended_by(block: nn.Module, layers: list[Layer], seen: Seen) -> Branch | None:
    """An attention that shares its keys gives more than its output, so nothing can stand in for it."""
    name = layers[0].projection.split(".")[0]
    if len(layers) > 1 or len(seen.get(name, ())) != 1 or shares_keys(block.get_submodule(name)):
        return None
    returned, output = seen[name][0][1], seen[layers[0].projection][0][1]
    if first(returned).shape != output.shape or not _agree(first(returned), output, 0):
        return None
    return Branch(name, None if isinstance(returned, Tensor) else len(returned) - 1)


def _mark_writers(
    linear_groups: list[LinearGroup], sparse: set[str], seen: Seen, before: Tensor, after: Tensor
) -> tuple[LinearGroup, ...]:
    """Mark the stages that end branches, if the block's output is its input plus theirs and the `sparse` branches'."""
    writers = [
        linear_group
        for linear_group in linear_groups
        if linear_group.branch and linear_group.layers[0].outputs == before.shape[-1]
    ]
    terms = [before, *(seen[linear_group.layers[0].projection][0][1].reshape(before.shape) for linear_group in writers)]
    outputs = [first(seen[branch][0][1]) for branch in sparse if branch in seen]
    terms += [output.reshape(before.shape) for output in outputs if output.numel() == before.numel()]
    stacked = torch.stack(terms).float()
    if not _agree(stacked.sum(0), after, stacked.abs().sum(0)):
        return tuple(linear_groups)
    return tuple(replace(linear_group, writes_stream=linear_group in writers) for linear_group in linear_groups)


def _agree(ours: Tensor, theirs: Tensor, scale: Tensor | float) -> bool:
    """Equal but for rounding at the size `scale`. NaNs pass: the job reports those, with the layer's name."""
    return not ((ours.float() - theirs.float()).abs() > 4 * torch.finfo(theirs.dtype).eps * scale).any()


def _other_matrices(block: Block, module: nn.Module) -> list[str]:
    """Linear layers that fit no stage, and experts that are not split. Routers are small, and stay float."""
    known = {layer.projection for layer in block.all_layers}
    return [
        f"{block.path}.{name}"
        for name, child in module.named_modules()
        if name not in known
        and not is_router_or_gate(name)
        and (is_linear(child) or any(p.dim() == 3 and min(p.shape) > 1 for p in child.parameters(recurse=False)))
    ]
