"""Routed experts as ordinary linear layers.

transformers keeps all of a block's experts in a few 3-D parameters. We split those into one `nn.Linear` for each
expert and projection, over the same storage, so that they can be watched, solved, packed and saved like any layer.
The family's own loop over its experts still runs: where it multiplies by a slice, the layer is called instead.
"""

import copy
import inspect
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from qworkbench.models.linear import float_layer, weight_of

STACKS = ("gate_up_proj", "up_proj", "down_proj")
# How Mixtral's files name an expert's layers.
FILE_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
NESTED_ROUTERS = ("granitemoe", "granitemoeshared", "granitemoehybrid")  # whose files have `router.layer.weight`
_BY_EXPERT = re.compile(r"(?P<stack>\D*)(?P<block>\d+)\..*experts\.(?P<expert>\d+)\.(?P<layer>\w+)\.(?P<part>\w+)")


class Split(nn.Module):
    """Mixed into a family's class of experts. Its children "0", "1", … each hold one expert's layers."""

    parts: dict[str, tuple[str, ...]]  # by 3-D parameter: the layers whose outputs, side by side, are its outputs
    transposed: bool  # whether that parameter is (experts, inputs, outputs)
    count: int


def stacks_of(module: nn.Module) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {n: p for n, p in module.named_parameters(recurse=False) if p.dim() == 3}
    return found if len(found) == 2 and "down_proj" in found and {*found} <= {*STACKS} else {}


def split_experts(model: nn.Module) -> None:
    """In place, so give it a copy of any model that is not ours."""
    for module in [module for module in model.modules() if stacks_of(module)]:
        _split(module)


def join_experts(model: nn.Module) -> None:
    """Go back to 3-D parameters, in place, wherever all of a block's experts are in float."""
    for module in [module for module in model.modules() if isinstance(module, Split)]:
        if all(
            type(layer) is nn.Linear for index in range(module.count) for layer in _expert(module, index).children()
        ):
            stacks = dict(joined(module))
            for index in range(module.count):
                delattr(module, str(index))
            module.__class__ = type(module).__bases__[1]
            for name, stack in stacks.items():
                module.register_parameter(name, nn.Parameter(stack, requires_grad=False))


def joined(module: Split, weight: Callable[[nn.Module], Tensor] = weight_of) -> Iterator[tuple[str, Tensor]]:
    """Each 3-D parameter, as the family has it."""
    for name in module.parts:
        slices = [torch.cat([weight(layer) for layer in _layers(module, name, i)]) for i in range(module.count)]
        yield name, torch.stack([W.T if module.transposed else W for W in slices])


def set_aside(skeleton: nn.Module, tensors: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    """Take out of `tensors` those that are stored expert by expert, and return them under the names of split layers.

    transformers would copy them all into 3-D parameters. It is left stand-ins for those, which take no memory.
    """
    ours, taken = {name: own for own, name in FILE_NAMES.items()}, {}
    stacked = {_block_number(path): (path, module) for path, module in skeleton.named_modules() if stacks_of(module)}
    matches = [found for key in tensors if (found := _BY_EXPERT.fullmatch(key))]
    # A checkpoint may hold another stack of blocks, such as a short one that predicts further tokens.
    stacks, own = Counter(found["stack"] for found in matches), [path for path, _ in stacked.values()]
    main = max(stacks, key=lambda stack: (stacks[stack], any(path.startswith(stack) for path in own)), default=None)
    for found in matches:
        if found["stack"] == main and found["block"] in stacked:
            path, module = stacked[found["block"]]
            layer = ours.get(found["layer"], found["layer"])
            taken[f"{path}.{found['expert']}.{layer}.{found['part']}"] = tensors.pop(found[0])
            for name, stack in stacks_of(module).items():
                tensors[f"{path}.{name}"] = torch.zeros((), dtype=dtype).expand(stack.shape)
    return taken


def loads_experts_apart(architecture: type[PreTrainedModel], config: PreTrainedConfig) -> bool:
    """Whether transformers looks for this family's experts one by one, as a packed checkpoint holds them."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

    with torch.device("meta"):
        skeleton = architecture(copy.deepcopy(config))
    stacked = {type(module).__name__ for module in skeleton.modules() if stacks_of(module)}
    patterns = (pattern for step in get_model_conversion_mapping(skeleton) for pattern in step.source_patterns)
    return stacked <= MODULES_TO_PATCH_FOR_QUANTIZATION.keys() or any("experts.*." in each for each in patterns)


def used_share(model: PreTrainedModel) -> float:
    """The share of a block's experts that one token goes through."""
    config = model.config.get_text_config()
    used = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None)
    count = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None)
    return used / count if used and count else 1.0


def is_expert(name: str) -> bool:
    return bool(_BY_EXPERT.fullmatch(f"{name}.weight"))


def experts_path(name: str) -> str | None:
    """The module that holds all of a block's experts, if this is a layer of one."""
    return name.rsplit(".", 2)[0] if is_expert(name) else None


def file_name(name: str, family: str) -> str:
    """What other readers call a module or a tensor, in a checkpoint that is stored expert by expert."""
    if family in NESTED_ROUTERS:
        return re.sub(r"\.router(?=\.weight$|$)", ".router.layer", name)
    if family != "mixtral":
        return name
    names = {"mlp": "block_sparse_moe", **(FILE_NAMES if is_expert(name) or _BY_EXPERT.fullmatch(name) else {})}
    return ".".join(names.get(part, part) for part in name.split("."))


def split_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The layers that 3-D parameters were split into, packed or not."""
    return {
        f"{path}.{index}.{name}": layer
        for path, module in model.named_modules()
        if isinstance(module, Split)
        for index in range(module.count)
        for name, layer in _expert(module, index).named_children()
    }


def _block_number(name: str) -> str | None:
    return next((part for part in name.split(".") if part.isdecimal()), None)


def _split(module: Any) -> None:
    stacks = stacks_of(module)
    (first, up), down = next(item for item in stacks.items() if item[0] != "down_proj"), stacks["down_proj"]
    gated = first == "gate_up_proj"
    transposed = up.shape[1] == down.shape[2] if gated else bool(getattr(module, "is_transposed", False))
    halves = gated and getattr(module, "is_concatenated", True)
    parts = {first: ("gate_proj", "up_proj") if halves else (first,), "down_proj": ("down_proj",)}
    for name in stacks:
        delattr(module, name)
    module.__class__ = _split_class(module.__class__)
    module.parts, module.transposed, module.count = parts, transposed, len(down)
    for index in range(len(down)):
        expert = nn.Module().train(module.training)
        for name, layers in parts.items():
            W = stacks[name].detach()[index]
            for layer, rows in zip(layers, (W.T if transposed else W).chunk(len(layers)), strict=True):
                expert.add_module(layer, float_layer(rows, None, conv1d=False).train(module.training))
        module.add_module(str(index), expert)


@cache
def _split_class(family: Any) -> type:
    # Unwrapped, `forward` is the plain loop, and not whichever batched kernel the config names.
    members: dict[str, Any] = {"forward": inspect.unwrap(family.forward)}
    for name in STACKS:
        members[name] = property(lambda self, name=name: _Stack(self, name))  # type: ignore[misc]
    return type(f"Split{family.__name__}", (Split, family), members)


def _expert(module: Split, index: int) -> nn.Module:
    return module.get_submodule(str(index))


def _layers(module: Split, name: str, index: int) -> list[nn.Module]:
    return [_expert(module, index).get_submodule(layer) for layer in module.parts[name]]


class _Stack:
    """Stands in for a 3-D parameter; or once it has been indexed, for one expert's slice of it."""

    def __init__(self, module: Split, name: str, index: int | None = None) -> None:
        self._module, self._name, self._index = module, name, index
        self.shape = (module.count,)

    def __getitem__(self, index: Any) -> "_Stack":
        return _Stack(self._module, self._name, int(index))

    def _times(self, x: Tensor) -> Tensor:
        if self._index is None:
            return torch.stack([self[index]._times(own) for index, own in enumerate(x)])
        return torch.cat([layer(x) for layer in _layers(self._module, self._name, self._index)], -1)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Mapping | None = None) -> Any:
        if function not in (F.linear, torch.matmul, torch.bmm, Tensor.matmul, Tensor.__matmul__):
            return NotImplemented
        x, stack = args[:2]
        bias = args[2] if len(args) > 2 else (kwargs or {}).get("bias")
        return stack._times(x) if bias is None else stack._times(x) + bias
