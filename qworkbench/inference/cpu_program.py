"""Read a transformers model's blocks, and write them down as a program for the CPU's fused step."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from qworkbench.hardware import jit
from qworkbench.inference.decoder import cache_shape
from qworkbench.inference.families import FUSED, attention_cap, windows_of
from qworkbench.inference.half_head import half_head
from qworkbench.kernels.cpu import step
from qworkbench.kernels.cpu.kernels import can_read
from qworkbench.kernels.cpu.products import can_read_floats
from qworkbench.kernels.cpu.program import MOST_ROWS, Linear, Program, Rows
from qworkbench.kernels.tiles import TILE, Tiles
from qworkbench.layers.embeddings import HalfHead
from qworkbench.layers.packed_linear import PackedLinear
from qworkbench.models.structure.experts import Split

ACTIVATIONS: dict[int, Any] = {
    step.SILU: F.silu,
    step.GELU: F.gelu,
    step.GELU_TANH: partial(F.gelu, approximate="tanh"),
}


class Unsupported(Exception):
    """Says what the fused step cannot do, as the end of a sentence that begins with "because"."""


class ModelProgram:
    """`stream` is given the tokens' embeddings, and `turns` their rope. A run leaves the `logits` of those wanted.

    turns: by the kind of block, where a family has a rope for each kind, and otherwise under None.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        if model.config.model_type not in FUSED:
            raise Unsupported(f"the fused step does not know {type(model).__name__}")
        self._config, self._body = model.config.get_text_config(), model.get_decoder()
        if getattr(self._config, "clip_qkv", None):
            raise Unsupported("it clips its queries and keys")
        _, kv_heads, head_size = cache_shape(model)
        self._sizes = [count * head_size for count in (self._config.num_attention_heads, kv_heads, kv_heads)]
        self.program = program = Program(self._config.num_attention_heads, kv_heads, head_size)
        self.stream = program.tensor("stream", self._config.hidden_size, program.tokens)
        self.turns: dict[str | None, np.ndarray] = {}
        for index, (block, window) in enumerate(zip(self._body.layers, windows_of(model), strict=True)):
            self._block(index, block, window, attention_cap(model) or 0)
        head = linear_of(model.get_output_embeddings())
        narrow = half_head(model, [torch.bfloat16, *[torch.float16] * jit.this_processor().reads_float16])
        last = self._norm("last", program.select_wanted(self.stream), self._body.norm)
        (self.logits,) = program.project(last, logits=head if narrow is None else Linear(narrow, head.bias))
        program.finish()

    def _block(self, index: int, block: Any, window: int | None, cap: float) -> None:
        norm, factor = partial(getattr, block), getattr(block, "residual_multiplier", 1)
        # Gemma 2 and OLMo 2 norm what each half of a block adds. Elsewhere `post_attention_layernorm` is the MLP's.
        after_mlp, between = norm("post_feedforward_layernorm", None), block.post_attention_layernorm
        after_attention, before_mlp = (
            (between, norm("pre_feedforward_layernorm", None)) if after_mlp else (None, between)
        )

        x = self._norm("normed", self.stream, norm("input_layernorm", None))
        added = self._attention(index, block.self_attn, x, window, cap)
        self.program.add(self.stream, self._norm("added", added, after_attention), factor)
        x = self._norm("normed", self.stream, before_mlp)
        mlp = block.block_sparse_moe if hasattr(block, "block_sparse_moe") else block.mlp
        added = self._experts(mlp, x) if hasattr(mlp, "experts") else self._mlp(mlp, x)
        self.program.add(self.stream, self._norm("added", added, after_mlp), factor)

    def _attention(self, index: int, attention: Any, x: Rows, window: int | None, cap: float) -> Rows:
        if hasattr(attention, "qkv_proj"):
            layers = _split(linear_of(attention.qkv_proj), self._sizes)
        else:
            layers = [linear_of(getattr(attention, f"{name}_proj")) for name in "qkv"]
        q, k, v = self.program.project(x, **dict(zip("qkv", layers, strict=True)))
        q = self._norm("normed q", q, getattr(attention, "q_norm", None))
        k = self._norm("normed k", k, getattr(attention, "k_norm", None))
        if getattr(attention, "use_rope", True):
            rope = self._body.rotary_emb
            kind = self._config.layer_types[index] if isinstance(rope.rope_type, dict) else None
            width = 2 * len(getattr(rope, f"{kind}_inv_freq" if kind else "inv_freq"))
            turns = self.turns.setdefault(kind, np.zeros((MOST_ROWS, width), np.float32))
            self.program.rope(q, turns)
            self.program.rope(k, turns)
        attended = self.program.attention(index, q, k, v, attention.scaling, window, cap)
        return self.program.project(attended, output=linear_of(attention.o_proj))[0]

    def _mlp(self, mlp: Any, x: Rows) -> Rows:
        return self.program.gated_mlp("output", x, _activation(mlp), [_gate_up_down(mlp)])

    def _experts(self, mixture: Any, x: Rows) -> Rows:
        router, experts = mixture.router if hasattr(mixture, "router") else mixture.gate, mixture.experts
        if isinstance(experts, Split):
            mlps = [_gate_up_down(expert) for name, expert in experts.named_children() if name.isdecimal()]
        else:
            stacks = zip(experts.gate_up_proj.detach(), experts.down_proj.detach(), strict=True)
            mlps = [[Linear(_readable(W)) for W in (*both.chunk(2), down)] for both, down in stacks]
        weight, normalized = _readable(router.weight.detach()), getattr(router, "norm_topk_prob", True)
        routing = self.program.route(x, Linear(weight), router.top_k, normalized)
        outputs = self.program.gated_mlp("experts", routing.inputs, _activation(experts), mlps, routing.spans)
        total = self.program.combine(outputs, routing)
        if hasattr(mixture, "shared_expert"):
            (gate,) = self.program.project(x, shared_gate=linear_of(mixture.shared_expert_gate))
            self.program.add(total, self._mlp(mixture.shared_expert, x), gate=gate)
        return total

    def _norm(self, name: str, x: Rows, norm: Any) -> Rows:
        if norm is None:
            return x
        gain = norm.weight.detach().float().contiguous()
        gemma = self._config.model_type.startswith("gemma")  # it stores each gain less 1
        return self.program.norm(name, x, 1 + gain if gemma else gain, self._config.rms_norm_eps)


def linear_of(layer: Any) -> Linear:
    """What a kernel would read of this layer."""
    weight: Tiles | Tensor | None
    if isinstance(layer, PackedLinear):
        weight = layer.tiles if layer.order is None else None
    else:
        weight = (
            layer.matrix if isinstance(layer, HalfHead) else layer.weight.detach() if type(layer) is nn.Linear else None
        )
    return Linear(_readable(weight), None if layer.bias is None else layer.bias.detach().float().contiguous())


def _readable(weight: Tiles | Tensor | None) -> Tiles | Tensor:
    if isinstance(weight, Tiles) and can_read(weight.layout, jit.this_processor()):
        return weight
    if isinstance(weight, Tensor) and can_read_floats(weight):
        return weight
    raise Unsupported("no kernel reads the size or the grid of some of its layers")


def _split(layer: Linear, sizes: Sequence[int]) -> list[Linear]:
    """Phi-3 holds several layers as one."""
    W, bias = layer
    if isinstance(W, Tiles) and any(size % TILE for size in sizes):
        raise Unsupported("its joined layers do not part between tiles")
    return [
        Linear(
            W.part(start, stop) if isinstance(W, Tiles) else W[start:stop], None if bias is None else bias[start:stop]
        )
        for start, stop in pairwise(accumulate(sizes, initial=0))
    ]


def _gate_up_down(mlp: Any) -> list[Linear]:
    if not hasattr(mlp, "gate_up_proj"):
        return [linear_of(layer) for layer in (mlp.gate_proj, mlp.up_proj, mlp.down_proj)]
    both = linear_of(mlp.gate_up_proj)
    return [*_split(both, [both.outputs // 2] * 2), linear_of(mlp.down_proj)]


def _activation(mlp: Any) -> int:
    """Told by its values, since transformers has several names and classes for each."""
    function = mlp.activation_fn if hasattr(mlp, "activation_fn") else mlp.act_fn
    x = torch.linspace(-4, 4, 17, dtype=torch.float32, device="cpu")
    for kind, known in ACTIVATIONS.items():
        if torch.allclose(function(x.clone()), known(x), rtol=0, atol=1e-5):
            return kind
    raise Unsupported(f"its activation is {type(function).__name__}")
