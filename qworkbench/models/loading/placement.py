"""Decide where each block of a model goes: all on one device, spread over several, or streamed from files."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import PreTrainedModel

from qworkbench.core.display import size
from qworkbench.core.errors import SettingError, choices, some
from qworkbench.hardware import devices
from qworkbench.hardware.devices import Placement, pick_device, place
from qworkbench.hardware.memory_maps import in_memory, is_mapped, release_pages
from qworkbench.models.loaded import LoadedModel, moved_copy, shared_copy
from qworkbench.models.offload import Offload, apply_offload, bring, offload_of, set_offload, spill
from qworkbench.models.structure.catcher import block_paths, usual_budget

Device = str | torch.device | None
Dtype = str | torch.dtype | None
DeviceMap = str | Mapping[str, str | int | torch.device] | None
# The share of a device's free memory that weights may take. The first device also does the quantizing.
FIRST_SHARE, OTHERS_SHARE, ONLY_SHARE = 0.5, 0.9, 0.8
PACKED_BYTES = 0.6  # for each weight of a usual variant


@dataclass(frozen=True)
class LoadOptions:
    """What the user has said of where a model should go. None leaves the choice to `arrange`.

    for_jobs: it will be quantized and not only run, so a GPU has to have room for that beside it.
    """

    device: Device = None
    dtype: Dtype = None
    stream: bool | None = None
    device_map: DeviceMap = None
    max_memory: int | None = None
    for_jobs: bool = True

    def __post_init__(self) -> None:
        if self.stream is not None and not isinstance(self.stream, bool):
            raise SettingError(f"stream cannot be {self.stream!r}.", "Give True or False, or leave it out.")
        if self.device_map is not None and (self.device is not None or self.stream is not None):
            raise SettingError("device_map says where everything goes.", "Leave out device and stream.")


@dataclass(frozen=True)
class Arrangement:
    """`offloads` has the blocks that are not simply on the first device, by path. `bytes` is what that device holds."""

    placement: Placement
    offloads: Mapping[str, Offload]
    bytes: int

    @property
    def streamed(self) -> bool:
        return any(offload.streamed for offload in self.offloads.values())

    def apply(self, model: PreTrainedModel, *, spilling: bool) -> PreTrainedModel:
        """A copy that is laid out so. Unless `spilling`, streamed blocks stay where they are, in files or not."""
        model = shared_copy(model)
        for path, offload in self.offloads.items():  # as if streamed, so that none goes by way of the first device
            set_offload(model.get_submodule(path), replace(offload, streamed=True))
        model = moved_copy(model, self.placement.device, self.placement.dtype)
        waiting = set[torch.Tensor]()
        for path, offload in self.offloads.items():
            set_offload(block := model.get_submodule(path), offload)
            if offload.streamed:
                bring(
                    block, torch.device("cpu"), offload.stored
                )  # nothing moves, unless a narrower dtype was asked for
            if spilling or not offload.streamed:
                apply_offload(block)
            waiting.update((*block.parameters(), *block.buffers()) if offload.streamed else ())
        for tensor in (*model.parameters(), *model.buffers()):
            # An edit to a view of a file would not last, and an edit to the file would change the model.
            if is_mapped(tensor) and tensor not in waiting:
                tensor.data = in_memory(tensor.data)
                release_pages()
        if spilling and self.streamed and self.placement.device.type == "cpu":  # these are mostly idle
            embeddings = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
            spill(torch.nn.ModuleList(embeddings), self.placement.dtype)
        return model


def arrange(
    model: PreTrainedModel, stored: torch.dtype, load_options: LoadOptions, *, in_files: bool, packed_bytes: int = 0
) -> Arrangement:
    """`model` may be a skeleton. If it is not `in_files` it is in memory, so only a GPU gains by streaming it.

    A packed checkpoint takes its `packed_bytes`, whatever its skeleton would.
    """
    if load_options.device_map is not None:
        return _by_map(model, stored, load_options)
    parameters = 0 if packed_bytes else model.num_parameters()
    where = place(
        stored, 0, load_options.device, load_options.dtype, load_options.max_memory
    )  # as if memory were no object
    whole = packed_bytes or parameters * where.dtype.itemsize
    most = ONLY_SHARE * where.free_bytes
    if where.device.type != "cpu" and not packed_bytes:
        if not in_files and (model.device, model.dtype) == (where.device, where.dtype) and not load_options.stream:
            return Arrangement(replace(where, free_bytes=where.free_bytes + whole), {}, whole)  # it is there already
        most = min(most, where.free_bytes - load_options.for_jobs * _job_bytes(model, where.device))
        narrow = _offloaded(model, where, dict.fromkeys(block_paths(model), where.device), asked=False, narrow=True)
        if whole > most >= narrow.bytes and not load_options.stream:
            return narrow
    too_large = whole > most and (in_files or where.device.type != "cpu")
    if too_large if load_options.stream is None else load_options.stream:
        notice = (
            f"The whole model would take {size(whole)} of the {size(where.free_bytes)} free on {where.device}, so it "
            "is streamed to leave room for work: one block is read at a time. Chatting will be slow."
        )
        where = replace(where, notices=(notice,) if whole > most else ())
        return _offloaded(model, where, dict.fromkeys(block_paths(model)), asked=bool(load_options.stream))
    where = place(stored, parameters, load_options.device, load_options.dtype, load_options.max_memory)
    return Arrangement(where, {}, packed_bytes or parameters * where.dtype.itemsize)


def is_streaming(whole: int, load_options: LoadOptions) -> bool:
    """Whether a model that takes `whole` bytes is to be streamed."""
    if load_options.stream is not None:
        return load_options.stream
    return whole > ONLY_SHARE * devices.room(pick_device(load_options.device), load_options.max_memory)


def stop_offloading(variant: PreTrainedModel, original: LoadedModel) -> None:
    """Make a variant's blocks ordinary, if they were elsewhere only for lack of room and a job fits beside them."""
    blocks, model = [variant.get_submodule(path) for path in block_paths(variant)], original.model
    if model.device.type == "cpu" or not all((offload := offload_of(each)) and not offload.asked for each in blocks):
        return
    floats = sum(weight.numel() for block in blocks for weight in block.parameters()) * model.dtype.itemsize
    packed = sum(buffer.nbytes for block in blocks for buffer in block.buffers())
    if floats + packed + _job_bytes(model, model.device, 0) <= devices.room(model.device, original.max_memory):
        for block in blocks:
            set_offload(block, None)


def _job_bytes(model: PreTrainedModel, device: torch.device, packed_bytes: float = PACKED_BYTES) -> int:
    """About what the default job takes beside the model, with its variant. `planning.memory` counts it closely."""
    blocks = [[*model.get_submodule(path).parameters()] for path in block_paths(model)]
    shapes = [weight.shape[-2:] for block in blocks for weight in block if weight.dim() > 1]
    sizes, widest = [sum(weight.numel() for weight in block) for block in blocks], max(map(max, shapes))
    solving = 10 * max(map(math.prod, shapes)) + 4 * widest**2 + 3 * devices.largest_at_once(device)
    running = 2 * widest**2 + 4 * usual_budget(device) * widest
    return 4 * max(solving, running) + 5 * max(sizes) + int(packed_bytes * sum(sizes))


def _offloaded(
    model: PreTrainedModel,
    where: Placement,
    homes: Mapping[str, torch.device | None],
    asked: bool = True,
    narrow: bool = False,
) -> Arrangement:
    """A block with no home is streamed. If `narrow`, those on the first device are widened only as they run."""
    offloads = {
        path: Offload(home or where.device, where.dtype, where.stored_dtype, home is None, asked)
        for path, home in homes.items()
        if narrow or home != where.device
    }
    sizes = [sum(p.numel() for p in model.get_submodule(path).parameters()) for path in offloads]
    held = (model.num_parameters() - sum(sizes) + max(sizes, default=0)) * where.dtype.itemsize
    return Arrangement(where, offloads, held + narrow * sum(sizes) * where.stored_dtype.itemsize)


def _by_map(model: PreTrainedModel, stored: torch.dtype, load_options: LoadOptions) -> Arrangement:
    """The embeddings' device is the first, and takes the head too. "disk", and "cpu" beside a GPU, are streamed."""
    given = (
        _automatic_map(model, stored, load_options) if load_options.device_map == "auto" else load_options.device_map
    )
    if not isinstance(given, Mapping):
        raise SettingError(f"device_map cannot be {given!r}.", "Give 'auto', or a device for each module by name.")
    names = {module: name for name, module in model.named_modules()}
    paths = block_paths(model)
    for key in given:
        if key not in names.values():
            raise SettingError(f"device_map names {key!r}, which is no module.", choices(key, names.values()))
        if any(key.startswith(f"{path}.") for path in paths):
            raise SettingError(f"device_map splits a block, at {key}.", "Give each block one device.")

    def entry(name: str) -> Any:
        keys = [key for key in given if not key or f"{name}.".startswith(f"{key}.")]
        return given[max(keys, key=len)] if keys else None

    entries = {name: entry(name) for name in (names[model.get_input_embeddings()], *paths)}
    if left_out := [name for name, value in entries.items() if value is None]:
        raise SettingError(f"device_map has no device for {some(left_out)}.", "Add the key '' for all the rest.")
    first, *homes = (None if value == "disk" else pick_device(value) for value in entries.values())
    where = place(stored, 0, first, load_options.dtype, load_options.max_memory)
    homes = [None if home and home.type == "cpu" and where.device.type != "cpu" else home for home in homes]
    return _offloaded(model, where, dict(zip(paths, homes, strict=True)))


def _automatic_map(model: PreTrainedModel, stored: torch.dtype, load_options: LoadOptions) -> Mapping[str, Any]:
    """accelerate fills each device in turn, and leaves the rest on disk."""
    from accelerate import infer_auto_device_map

    found = devices.all_devices()
    shares = [FIRST_SHARE, *[OTHERS_SHARE] * len(found)] if len(found) > 1 else [ONLY_SHARE]
    rooms = [
        int(share * devices.room(each, load_options.max_memory)) for share, each in zip(shares, found, strict=False)
    ]
    dtype, paths = place(stored, 0, found[0], load_options.dtype).dtype, block_paths(model)
    blocks = torch.nn.ModuleList(model.get_submodule(path) for path in paths)
    rooms[0] -= (model.num_parameters() - sum(p.numel() for p in blocks.parameters())) * dtype.itemsize
    limits: dict[int | str, int] = {number: max(room, 0) for number, room in enumerate(rooms)}
    limits["cpu"] = 0
    numbered = infer_auto_device_map(
        blocks,
        max_memory=limits,
        no_split_module_classes=[type(block).__name__ for block in blocks],
        special_dtypes={name: dtype for name, _ in blocks.named_parameters()},
        clean_result=False,
    )
    places = [numbered.get(str(index)) for index in range(len(paths))]
    homes = [found[0], *(found[number] if isinstance(number, int) else "disk" for number in places)]
    return dict(zip(["", *paths], homes, strict=True))
