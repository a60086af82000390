"""Choose a model's decoder. Any but the stock one has to match the stock forward first."""

from importlib import import_module
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from qworkbench.hardware.trust import trusted
from qworkbench.inference.batched_decoder import BatchedDecoder
from qworkbench.inference.decoder import Decoder
from qworkbench.inference.families import BATCHED, fixed_rope_length
from qworkbench.inference.half_head import head_checksum
from qworkbench.inference.stock_decoder import StockDecoder
from qworkbench.layers.simulation import PREFIX
from qworkbench.models.hooks import is_patched

# Imported on first use, since numba takes a second.
FAST = {
    "cpu": ("qworkbench.inference.cpu_decoder", "FusedDecoder"),
    "cuda": ("qworkbench.inference.cuda_graph", "GraphDecoder"),
}
PROBE_TOKENS, PROBE_STEPS = 8, 4
# By the size of the model's dtype. A wrong step is off by 30% or more.
TOLERANCE = {4: 0.005, 2: 0.1}


def choose_decoder(model: PreTrainedModel, length: int = 0) -> Decoder:
    """The fastest that is right for a sequence of `length` tokens."""
    if reason := _obstacle(model, length):
        return StockDecoder(model, reason)
    vocabulary = model.get_output_embeddings().out_features
    ids = torch.linspace(2, vocabulary - 1, PROBE_TOKENS, dtype=torch.float64).long().tolist()
    with torch.no_grad():
        expected = model(input_ids=torch.tensor([ids], device=model.device), use_cache=False).logits[0, -PROBE_STEPS:]
    if not expected.isfinite().all():
        return StockDecoder(model, "its logits are not finite")

    def checked(kind: Any, *arguments: Any) -> Decoder | None:
        made: list[Decoder] = []

        @torch.inference_mode(False)
        def agrees() -> bool:
            made.append(kind(model, *arguments))
            return _matches(made[0], ids, expected)

        return made[0] if trusted(f"The {kind.path} decoding step", agrees) else None

    reason = f"there is no faster step for {model.device.type}"
    if model.device.type in FAST:
        module, name = FAST[model.device.type]
        kind = getattr(import_module(module), name)
        if not (obstacle := kind.obstacle(model)) and (decoder := checked(kind)):
            return decoder
        reason = obstacle or f"the {kind.path} step did not pass its check"
    return checked(BatchedDecoder, reason) or StockDecoder(model, "no other step passed its check against that")


def _matches(decoder: Decoder, ids: list[int], expected: Tensor) -> bool:
    slot, start = decoder.open(), len(ids) - len(expected)
    decoder.forward([(slot, ids[:start])])
    found = torch.cat([decoder.forward([(slot, [token])])[0].clone() for token in ids[start:]])
    decoder.close(slot)
    # A shift of all the logits changes no prediction, and would hide an error beside it.
    ours, theirs = (logits.float() - logits.float().mean(-1, keepdim=True) for logits in (found, expected))
    return bool((ours - theirs).norm() <= TOLERANCE[min(4, expected.dtype.itemsize)] * theirs.norm())


def _obstacle(model: PreTrainedModel, length: int) -> str | None:
    """What a few tokens of the check would not show."""
    config = model.config
    if config.model_type not in BATCHED or not type(model).__module__.startswith("transformers."):
        return f"no other step knows {type(model).__name__}"
    if config._attn_implementation.startswith(PREFIX) or any("preparation" in vars(m) for m in model.modules()):
        return "it simulates rounded activations or rotations"
    if any(map(is_patched, model.modules())):
        return "it has hooks, which a fast step would not run"
    if model.training:
        return "it is in training mode"
    if length > fixed_rope_length(model):
        return f"its rope changes once a text is over {fixed_rope_length(model):,} tokens"
    return None


def state_of(model: PreTrainedModel) -> tuple[Any, ...]:
    """It changes when the model is moved, cast, edited or hooked, after which neither a decoder nor a cache holds."""
    tensors = [
        (t.device, t.dtype, t.data_ptr() if t.device.type in FAST else id(t), t.is_inference() or t._version)
        for t in chain(model.parameters(), model.buffers())
    ]
    # An edit through `.data` leaves no trace, and the fused step may hold its own copies of gains, biases and the head.
    vectors = [p.detach().float().numpy().tobytes() for p in model.parameters() if p.dim() == 1 and p.is_cpu]
    return (
        *tensors,
        *map(hash, vectors),
        head_checksum(model),
        model.config._attn_implementation,
        *((id(module), module.training, is_patched(module)) for module in model.modules()),
    )
