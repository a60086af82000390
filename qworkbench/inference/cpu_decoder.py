"""Decode on the CPU without Python in the way: describe the model once to `step.decode_token`, and call that."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from qworkbench.hardware import jit, threads
from qworkbench.inference.decoder import FastDecoder
from qworkbench.kernels.cpu import step
from qworkbench.kernels.cpu.kernels import can_read, scratch_bytes
from qworkbench.kernels.cpu.primitives import compile_worker
from qworkbench.kernels.cpu.products import address, can_read_floats, describe, row_reader
from qworkbench.kernels.tiles import TILE, Tiles
from qworkbench.layers.embeddings import HalfHead, Lookup
from qworkbench.layers.packed_linear import PackedLinear

# With fewer weights than this for each thread in a block, threads would spend their time waiting for each other.
WEIGHTS_PER_THREAD = 2**17


class FusedDecoder(FastDecoder):
    path = "fused"

    @staticmethod
    def obstacle(model: PreTrainedModel) -> str | None:
        if model.config.hidden_act not in ("silu", "swish"):
            return f"its activation is {model.config.hidden_act}"
        layers = [model.lm_head, *(layer for block in model.model.layers for layer in _projections(block))]
        if any(_weight(layer) is None for layer in layers):
            return "no kernel reads the size or the grid of some of its layers"
        return None

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model, torch.float32)
        self.note = f"One compiled call for each token, with {jit.this_processor().instructions} kernels."
        self._kept: list[object] = []  # all that the records point to
        config, body = model.config, model.model
        self._blocks = np.array([self._describe_block(block) for block in body.layers], step.BLOCK)
        self._counters = np.zeros(2 * step.DONE, np.uint8)

        size, width, hidden = self.keys.shape[-1], config.hidden_size, config.intermediate_size
        heads, kv_heads, vocabulary = config.num_attention_heads, config.num_key_value_heads, model.lm_head.out_features
        widest = max(width, hidden, heads * size)
        self._most_threads = max(1, 3 * width * hidden // WEIGHTS_PER_THREAD)
        vectors = {
            name: torch.zeros(1, (vocabulary if name == "logits" else widest) + TILE, dtype=torch.float32, device="cpu")
            for name in step.VECTORS
        }
        self._kept.append(vectors)
        self._stream, self._logits = vectors["stream"][:, :width], vectors["logits"][:, :vocabulary]
        self._stream_row, self._embedding = self._stream.numpy()[0], _embedder(body.embed_tokens)
        self._step = np.zeros((), step.STEP)
        self._set(depth=len(body.layers), width=width, heads=heads, kv_heads=kv_heads, head_size=size, hidden=hidden)
        self._set(**{name: address(vector) for name, vector in vectors.items()}, scratch_bytes=scratch_bytes(1, widest))
        self._set(counters=self._counters.ctypes.data, blocks=self._blocks.ctypes.data)
        self._set(last_gain=self._gain(body.norm), head=self._matrix(model.lm_head))
        self._set(epsilon=config.rms_norm_eps, scaling=body.layers[0].self_attn.scaling)

    def step(self, token: int, position: int) -> Tensor:
        self._stream_row[:] = self._embedding(token)
        parts = min(torch.get_num_threads(), self._most_threads)
        self._set(position=position, parts=parts)
        self._counters[:] = 0
        threads.run(_worker(), self._step.ctypes.data, parts)
        return self._logits

    def cache_moved(self) -> None:
        self._blocks["keys"], self._blocks["values"] = ([*map(address, held)] for held in (self.keys, self.values))
        capacity = self.keys.shape[2]
        # The model's own rope, so that every way of scaling it is right.
        positions = torch.arange(capacity, device="cpu")[None]
        self._rope = [table.contiguous() for table in self.model.model.rotary_emb(self._stream, positions)]
        if self._rope[0].shape[-1] != self.keys.shape[-1]:
            raise ValueError("its rope turns only a part of each head")
        self._set(capacity=capacity, cos=address(self._rope[0]), sin=address(self._rope[1]))

    def _set(self, **fields: float) -> None:
        for name, value in fields.items():
            self._step[name] = value

    def _describe_block(self, block: Any) -> tuple[int, ...]:
        head_norms = (getattr(block.self_attn, name, None) for name in ("q_norm", "k_norm"))
        norms = (block.input_layernorm, block.post_attention_layernorm, *head_norms)
        return (*map(self._matrix, _projections(block)), *map(self._gain, norms), 0, 0)

    def _matrix(self, layer: Any) -> int:
        weight, bias = _weight(layer), None if layer.bias is None else layer.bias.detach().float().contiguous()
        assert weight is not None
        record = describe(weight, bias=bias)
        self._kept += [weight, bias, record]
        return record.ctypes.data

    def _gain(self, norm: Any) -> int:
        gain = None if norm is None else norm.weight.detach().float().contiguous()
        self._kept.append(gain)
        return address(gain)


def _projections(block: Any) -> list[nn.Module]:
    """In the order of `step.PROJECTIONS`."""
    parts = {**dict(block.self_attn.named_children()), **dict(block.mlp.named_children())}
    return [parts[f"{name}_proj"] for name in step.PROJECTIONS]


def _weight(layer: nn.Module) -> Tiles | Tensor | None:
    """What a kernel would read of this layer, if one can."""
    if isinstance(layer, PackedLinear):
        return layer.tiles if layer.order is None and can_read(layer.tiles.layout, jit.this_processor()) else None
    W = layer.matrix if isinstance(layer, HalfHead) else layer.weight.detach() if type(layer) is nn.Linear else None
    return W if W is not None and can_read_floats(W) else None


def _embedder(embeddings: nn.Module) -> Callable[[int], np.ndarray]:
    if isinstance(embeddings, Lookup) and isinstance(tiles := _weight(embeddings.table), Tiles):
        return row_reader(tiles)
    return lambda token: embeddings(torch.tensor([token], device="cpu"))[0].float().numpy()


@cache
def _worker() -> Any:
    return compile_worker(step.decode_token)
