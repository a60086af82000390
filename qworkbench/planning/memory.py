"""A rough count of the memory that a job needs besides the original, and where its activations can wait."""

import math
import shutil
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from qworkbench.core.display import size
from qworkbench.hardware.devices import free_memory, largest_at_once, room
from qworkbench.hardware.memory_maps import scratch_folder
from qworkbench.hardware.process_group import process_group
from qworkbench.inference import self_calibration
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.offload import copies_blocks, is_streamed, offload_of
from qworkbench.models.structure.blocks import Structure
from qworkbench.models.structure.catcher import usual_budget
from qworkbench.planning.budget import PROXY_BITS, TRACED_LENGTH, TRACED_TOKENS
from qworkbench.planning.ceiling import CACHE_BYTES, cache_bytes
from qworkbench.recipe import Recipe

# One pass over the calibration serves as many experts as have Hessians of this size in all.
HESSIAN_BYTES = 2**29


@dataclass(frozen=True)
class Amount:
    """How much calibration there is: its tokens in all, and those of its longest window.

    for_proxy: a size or a budget first uses some of it to find each layer's sensitivity.
    """

    tokens: int
    longest: int
    for_proxy: bool = False


@dataclass(frozen=True)
class Need:
    """`bytes` on the model's device, with the activations on the "device", the "host" or the "disk".

    blocks_stay: the original's blocks are held elsewhere only for lack of room, and the variant's need not be.
    """

    bytes: int
    activations: str
    blocks_stay: bool
    conflicts: list[str]


def find_need(recipe: Recipe, loaded: LoadedModel, structure: Structure, amount: Amount, packed_bytes: int) -> Need:
    """Activations stay as near to the device as there is room for."""
    model, streamed = loaded.model, is_streamed(loaded.model)
    offloads = [offload_of(model.get_submodule(block.path)) for block in structure.blocks]
    in_float = not recipe.stack.solver.rounds or recipe.unpackable
    made = loaded.stored_bytes * model.dtype.itemsize // loaded.stored_dtype.itemsize if in_float else packed_bytes
    work, free = _working_memory(recipe, loaded, structure, amount), room(model.device, loaded.max_memory)
    # If they stay, there is still room for another job, whose blocks then may not.
    stay = model.device.type != "cpu" and all(each and not each.asked for each in offloads) and work + made <= free
    at_home = sum(not each or (each.device == model.device and not each.streamed) for each in offloads) / len(offloads)
    work, held = work + int(max(at_home, stay) * made), _activations(recipe, loaded, structure, amount)
    if work + held <= free:
        work, home = work + held, "device"
    else:
        home = "host" if model.device.type != "cpu" and held <= 0.8 * free_memory(torch.device("cpu")) else "disk"
    first_passes = [*_first_passes(recipe, loaded, structure, amount, at_home)]
    work = max([work, *(in_memory for in_memory, _ in first_passes)])

    conflicts = []
    if work > free:
        streaming = " Or stream the model, with stream=True (--stream)." if loaded.location and not streamed else ""
        conflicts.append(
            f"The job needs about {size(work)}, and {model.device} has {size(free)} free. {remedy(recipe)}{streaming}"
        )
    # Each streamed block is written twice: to be resumed from, and to be read as the variant runs.
    kept = sum(recipe.stack.solver.kept_bytes(structure))
    if on_disk := max([(2 * made + kept) * streamed + held * (home == "disk"), *(disk for _, disk in first_passes)]):
        existing = next(folder for folder in (scratch_folder().absolute() / "any").parents if folder.exists())
        if on_disk > (left := shutil.disk_usage(existing).free):
            conflicts.append(
                f"The job needs about {size(on_disk)} in {scratch_folder()}, which has {size(left)} free. "
                f"Free some, or set QWORKBENCH_SCRATCH to another folder. {remedy(recipe) * (home == 'disk')}".strip()
            )
    return Need(work, home, stay, conflicts)


def remedy(recipe: Recipe) -> str:
    own = "lower own_tokens, " if recipe.stack.solver.extra_tokens else ""
    return f"Calibrate on fewer or shorter samples, {own}remove variants, or use method='rtn'."


def _first_passes(
    recipe: Recipe, loaded: LoadedModel, structure: Structure, amount: Amount, at_home: float
) -> Iterator[tuple[int, int]]:
    """The bytes in memory and on disk, for each pass that is over before the first block is begun."""
    model, solver, streamed = loaded.model, recipe.stack.solver, is_streamed(loaded.model)
    if amount.for_proxy:
        tokens, window = min(amount.tokens, 2 * TRACED_TOKENS), min(amount.longest, TRACED_LENGTH)
        in_memory, on_disk = _backward_pass(loaded, structure, tokens, window)
        proxy = sum(layer.size for layer in structure.layers.values()) * PROXY_BITS // 8
        tables = 2 * loaded.vocabulary * structure.width * PROXY_BITS // 8  # the embeddings and the head
        yield in_memory + int(at_home * proxy) + tables, on_disk + proxy * streamed
    if solver.traces:
        in_memory, on_disk = _backward_pass(loaded, structure, amount.tokens // process_group().size, amount.longest)
        on_disk += sum(solver.kept_bytes(structure)) * copies_blocks(model)
        yield in_memory + solver.memory(loaded, structure, amount.longest), on_disk
    if solver.extra_tokens and streamed:  # the KV cache of the text that the model writes
        length = loaded.window_length(self_calibration.LENGTH)
        at_once = min(self_calibration.BATCH, math.ceil(solver.extra_tokens / length))
        yield at_once * cache_bytes(model.config.get_text_config(), length) * model.dtype.itemsize // CACHE_BYTES, 0


def _backward_pass(loaded: LoadedModel, structure: Structure, tokens: int, window: int) -> tuple[int, int]:
    """In memory and on disk. A whole model holds one window's activations for every block.

    A streamed one holds the head or one block at a time, and every window's gradient. The blocks' inputs are on disk.
    """
    config, itemsize = loaded.model.config.get_text_config(), loaded.model.dtype.itemsize
    chosen = getattr(config, "num_experts_per_tok", None) or 2
    outputs = [
        sum(layer.outputs for layer in block.layers)
        + sum(chosen * sum(layer.outputs for layer in wave[0].layers) for wave in block.routed)
        for block in structure.blocks
    ]
    logits = 3 * window * loaded.vocabulary
    if not copies_blocks(loaded.model):
        return (2 * window * sum(outputs) + logits) * itemsize, 0
    weights = max(sum(layer.size for layer in each.all_layers) for each in structure.blocks)
    at_once = max(2 * weights + 3 * window * max(outputs), loaded.vocabulary * structure.width + logits)
    streams = tokens * structure.width * itemsize
    return at_once * itemsize + 2 * streams, len(structure.blocks) * streams


def _working_memory(recipe: Recipe, loaded: LoadedModel, structure: Structure, amount: Amount) -> int:
    """Only one block is worked on at a time."""
    model, widest = loaded.model, structure.widest_input
    block = max(sum(layer.size for layer in each.all_layers) for each in structure.blocks)
    largest = max(layer.size for layer in structure.layers.values())
    squares = 4 if recipe.calibrated else 0  # H, and what is made on the way to its factor
    linear_group = max(
        (
            8 * sum(layer.size for layer in each.layers) + squares * each.layers[0].inputs ** 2
            for each in structure.all_linear_groups
        ),
        default=0,
    )
    float32_copies = block * (3 * recipe.transforms + 12 * (bool(recipe.stack.tuning)))
    if recipe.stack.rotation:  # the embeddings and the head, before and after
        float32_copies += 4 * model.get_input_embeddings().weight.numel()
    need = 4 * float32_copies + block * (model.dtype.itemsize + 1)  # the block in hand, and its codes
    # An accelerator searches and refits scales in large pieces.
    pieces = 0 if model.device.type == "cpu" else 3 * min(largest_at_once(model.device), 8 * largest)
    solving = 4 * (linear_group + pieces)
    if not recipe.calibrated:
        return need + solving
    experts = max(
        (sum(s.layers[0].inputs ** 2 for s in wave) for b in structure.blocks for wave in b.routed), default=0
    )
    running = 2 * 4 * widest**2 + _batch_bytes(loaded, structure, amount)  # while H and the cross term are summed
    need += max(solving, running) + min(4 * experts, HESSIAN_BYTES)
    return need + sum(method.memory(loaded, structure, amount.longest) for method in recipe.stack)


def _batch_bytes(loaded: LoadedModel, structure: Structure, amount: Amount) -> int:
    """A batch in a block: its widest activations, and the scores of an attention that is not fused."""
    model, config = loaded.model, loaded.model.config.get_text_config()
    tokens = max(amount.longest, min(usual_budget(model.device), amount.tokens))
    fused = "sdpa" in str(config._attn_implementation) or "flash" in str(config._attn_implementation)
    scores = 0 if fused else 2 * getattr(config, "num_attention_heads", 0) * amount.longest
    return 4 * tokens * max(4 * structure.widest_input, scores)


def _activations(recipe: Recipe, loaded: LoadedModel, structure: Structure, amount: Amount) -> int:
    """The stream, the attention's output and one wide input; and the original's side for a corrected target."""
    per_token = structure.width * (6 if recipe.stack.solver.corrects else 3) + structure.widest_input
    tokens = math.ceil(amount.tokens / process_group().size) if recipe.calibrated else 0
    return tokens * per_token * holding_dtype(loaded.model.dtype, loaded.stored_dtype).itemsize


def holding_dtype(running: torch.dtype, stored: torch.dtype) -> torch.dtype:
    """A bfloat16 model is made for bfloat16 activations, so it loses little by them when it runs wider for speed.
    float16 is not used so, since it can overflow."""
    return stored if stored == torch.bfloat16 else running
