"""Blocks that are not simply on the model's device: they are on another GPU, streamed from a file, or held in fewer
bits than they compute in.

Such a block has a placement, and two hooks. As it is called, its arguments and any weights that are elsewhere come to
its device. Afterwards its output goes back, and the copies are dropped. So the model's own forward pass still works.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from qworkbench.hardware.devices import narrowed
from qworkbench.hardware.memory_maps import check_unchanged, is_mapped, release_pages, spilled
from qworkbench.models.hooks import first_argument, moved

Slot = tuple[dict[str, Any], str, Tensor]  # a module's parameters or buffers, a name among them, and its tensor


@dataclass(frozen=True)
class Offload:
    """Where a block computes, and in what. Its weights wait as `stored`: there, or if it is `streamed`, in files.

    asked: the user has said where it goes, so a quantized copy goes there too, though it would fit on the device.
    """

    device: torch.device
    dtype: torch.dtype
    stored: torch.dtype
    streamed: bool
    asked: bool = True


def offload_of(block: nn.Module) -> Offload | None:
    return vars(block).get("offload")


def is_streamed(model: nn.Module) -> bool:
    return any(offload.streamed for offload in map(offload_of, model.modules()) if offload)


def copies_blocks(model: nn.Module) -> bool:
    """Whether some blocks are read or widened only as they run. A backward pass through all would keep every copy."""
    offloads = filter(None, map(offload_of, model.modules()))
    return any(each.streamed or each.stored != each.dtype for each in offloads)


def set_offload(block: nn.Module, offload: Offload | None) -> None:
    """With None, it becomes an ordinary block again. Either way its weights stay where they are."""
    if offload and "offload" not in vars(block):
        block.register_forward_pre_hook(_arrive, with_kwargs=True)
        block.register_forward_hook(_leave, always_call=True, prepend=True)
    if offload or "offload" in vars(block):
        vars(block)["offload"] = offload


def apply_offload(block: nn.Module) -> None:
    """Move a block's weights to where they wait."""
    if (offload := offload_of(block)) and offload.streamed:
        spill(block, offload.stored)
    elif offload:
        for held, name, old in _slots(block):
            held[name] = _like(old, _stored(old, offload.stored).to(offload.device))


def spill(module: nn.Module, dtype: torch.dtype) -> None:
    """Move whatever is not in a file yet into one. A parameter is narrowed to `dtype`, if that loses nothing."""
    slots = [slot for slot in _slots(module) if not is_mapped(slot[2])]
    olds = {id(old): old for _, _, old in slots}  # tied weights stay tied
    news = dict(
        zip(olds, map(_like, olds.values(), spilled([_stored(old, dtype) for old in olds.values()])), strict=True)
    )
    for held, name, old in slots:
        held[name] = news[id(old)]


def bring(module: nn.Module, device: torch.device, dtype: torch.dtype) -> list[Slot]:
    """Move a module's tensors, and return those that were replaced. Buffers keep their dtype, as rope needs float32."""
    slots, replaced = _slots(module), []
    check_unchanged(tensor for _, _, tensor in slots)
    for held, name, old in slots:
        new = old.to(device, dtype if isinstance(old, nn.Parameter) and old.is_floating_point() else old.dtype)
        if new is not old:
            held[name] = _like(old, new)
            replaced.append((held, name, old))
    return replaced


def run_beside(layer: nn.Module, x: Tensor) -> Tensor:
    """Call one layer of a block by itself, wherever its weights are."""
    replaced = bring(layer, x.device, x.dtype)
    try:
        return layer(x)
    finally:
        _put_back(replaced)


def _stored(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return narrowed(tensor, dtype) if isinstance(tensor, nn.Parameter) and tensor.is_floating_point() else tensor


def _slots(module: nn.Module) -> list[Slot]:
    holders: list[dict[str, Any]] = [held for part in module.modules() for held in (part._parameters, part._buffers)]
    return [(held, name, tensor) for held in holders for name, tensor in held.items() if tensor is not None]


def _like(old: Tensor, new: Tensor) -> Tensor:
    return nn.Parameter(new, requires_grad=False) if isinstance(old, nn.Parameter) else new


def _put_back(replaced: list[Slot]) -> None:
    for held, name, old in replaced:
        held[name] = old
    release_pages()


def _arrive(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (offload := offload_of(block)) is None or "forward" in vars(block):  # or something stands in for it
        return None
    vars(block)["visit"] = bring(block, offload.device, offload.dtype), first_argument(args, kwargs).device
    return moved((args, kwargs), offload.device)


def _leave(block: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
    if (visit := vars(block).pop("visit", None)) is None:
        return None
    _put_back(visit[0])
    return moved(output, visit[1])
