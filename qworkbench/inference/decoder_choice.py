"""Choose a model's decoder, and keep it between turns. A fast one has to match the stock forward first."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from qworkbench.hardware.trust import trusted
from qworkbench.inference.decoder import Decoder, FastDecoder, StockDecoder
from qworkbench.layers.simulation import PREFIX
from qworkbench.models.hooks import is_patched
from qworkbench.models.loaded import LoadedModel

FAMILIES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
# Imported on first use, since numba takes a second.
FAST = {
    "cpu": ("qworkbench.inference.cpu_decoder", "FusedDecoder"),
    "cuda": ("qworkbench.inference.cuda_graph", "GraphDecoder"),
}
PROBE_TOKENS, PROBE_STEPS = 8, 4
# By the size of the model's dtype. A wrong step is off by 30% or more.
TOLERANCE = {4: 0.005, 2: 0.1}


@dataclass
class _Kept:
    """A decoder, the state of the model that it was made for, and the conversation that it has read."""

    decoder: Decoder
    state: tuple[Any, ...]
    conversation: Sequence[Any] = ()


@contextmanager
def borrowed_decoder(loaded: LoadedModel, length: int, messages: Sequence[Any] = ()) -> Iterator[Decoder]:
    """A decoder for up to `length` tokens. Nobody else has it meanwhile.

    It still has its cache only if `messages` go on from the last ones, so asking twice gives one answer.
    """
    model = loaded.model
    state = (_state(model), length > _reach(model))
    try:
        kept = loaded.kept.pop()
    except IndexError:
        kept = None
    if kept is None or kept.state != state:
        kept = _Kept(choose_decoder(model, length), state)
    before = len(kept.conversation)
    if not (0 < before < len(messages) and list(messages[:before]) == list(kept.conversation)):
        kept.decoder.cached = []
    kept.conversation = messages
    try:
        yield kept.decoder
    finally:
        loaded.kept[:] = [kept]


def choose_decoder(model: PreTrainedModel, length: int) -> Decoder:
    if reason := _obstacle(model, length):
        return StockDecoder(model, reason)
    module, name = FAST[model.device.type]
    kind = getattr(import_module(module), name)
    if reason := kind.obstacle(model):
        return StockDecoder(model, reason)
    ids = torch.linspace(2, model.lm_head.out_features - 1, PROBE_TOKENS, dtype=torch.float64).long().tolist()
    with torch.no_grad():
        expected = model(input_ids=torch.tensor([ids], device=model.device), use_cache=False).logits[0, -PROBE_STEPS:]
    if not expected.isfinite().all():
        return StockDecoder(model, "its logits are not finite")
    made: list[FastDecoder] = []

    @torch.inference_mode(False)
    def agrees() -> bool:
        made.append(kind(model))
        return _matches(made[0], ids, expected)

    if trusted(f"The {kind.path} decoding step", agrees):
        return made[0]
    return StockDecoder(model, f"the {kind.path} step did not pass its check against that")


def _matches(decoder: FastDecoder, ids: list[int], expected: Tensor) -> bool:
    start = len(ids) - len(expected)
    decoder.logits_after(ids[:start], 0)
    found = torch.cat([decoder.logits_after(ids[: known + 1], known).clone() for known in range(start, len(ids))])
    # A shift of all the logits changes no prediction, and would hide an error beside it.
    ours, theirs = (logits.float() - logits.float().mean(-1, keepdim=True) for logits in (found, expected))
    return bool((ours - theirs).norm() <= TOLERANCE[min(4, expected.dtype.itemsize)] * theirs.norm())


def _obstacle(model: PreTrainedModel, length: int) -> str | None:
    """What a few tokens of the check would not show."""
    config = model.config
    if type(model).__name__ != f"{FAMILIES.get(config.model_type)}ForCausalLM":
        return f"the fast step is only for {', '.join(FAMILIES.values())}"
    if model.device.type not in FAST:
        return f"there is no fast step for {model.device.type}"
    if config._attn_implementation.startswith(PREFIX) or any("preparation" in vars(m) for m in model.modules()):
        return "it simulates rounded activations or rotations"
    if any(map(is_patched, model.modules())):
        return "it has hooks, which a fast step would not run"
    if model.training:
        return "it is in training mode"
    if (config.rope_parameters or {}).get("rope_type") in ("dynamic", "longrope"):
        return "its rope changes with the length of the text"
    if length > _reach(model):
        return f"the conversation may outgrow its sliding window of {_reach(model)} tokens"
    return None


def _reach(model: PreTrainedModel) -> float:
    """How many tokens all of its blocks can see."""
    config = model.config
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    return (slides and getattr(config, "sliding_window", None)) or math.inf


def _state(model: PreTrainedModel) -> tuple[Any, ...]:
    """It changes when the model is moved, cast, edited or hooked, after which neither a step nor a cache holds."""
    tensors = [
        (t.device, t.dtype, t.data_ptr() if t.device.type in FAST else id(t), t.is_inference() or t._version)
        for t in chain(model.parameters(), model.buffers())
    ]
    # An edit through `.data` leaves no trace, and the fused step may hold its own copies of gains and biases.
    vectors = [p.detach().float().numpy().tobytes() for p in model.parameters() if p.dim() == 1 and p.is_cpu]
    return (
        *tensors,
        *map(hash, vectors),
        *((id(module), module.training, is_patched(module)) for module in model.modules()),
    )
