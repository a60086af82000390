"""Runs in vLLM's environment: load checkpoints with its own config parsing, model classes and weight loaders.

Its kernels need a GPU. So once it has loaded a layer, the tensors that it holds are expanded here, with the widths
and groups for which it made room, and plain torch multiplies by them and attends.
"""

import gc
import importlib
import json
import os
import pkgutil
import re
import sys
import traceback
from pathlib import Path
from unittest.mock import MagicMock

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor import model_loader
from vllm.model_executor.layers import activation, attention, fused_moe, linear, vocab_parallel_embedding
from vllm.model_executor.layers.quantization import auto_awq, auto_gptq, compressed_tensors
from vllm.model_executor.layers.quantization.utils import marlin_utils
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype

job = json.load(sys.stdin)
folder = Path(job["folder"])
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
# It makes these whether or not a model has them: for packed experts, and for a rounded KV cache.
OPTIONAL = re.compile(
    r"\.(w13_bias|w2_bias|w13_input_global_scale|w2_input_global_scale|[qkv]_scale|[qkv]_zero_point)$"
)
TABLES = (linear.LinearBase, vocab_parallel_embedding.VocabParallelEmbedding)


class Attention(torch.nn.Module):
    """Causal attention over one sequence, with no cache."""

    def __init__(self, num_heads, head_size, scale, *args, **options):
        super().__init__()
        self.head_size, self.scale, self.window = head_size, scale, options.get("per_layer_sliding_window")
        self.cap = options.get("logits_soft_cap")

    def forward(self, query, key, value, *args, **options):
        q, k, v = (part.float().reshape(len(part), -1, self.head_size) for part in (query, key, value))
        k, v = (part.repeat_interleave(q.shape[1] // part.shape[1], 1) for part in (k, v))
        scores, back = (
            self.scale * torch.einsum("ihd,jhd->hij", q, k),
            torch.arange(len(q))[:, None] - torch.arange(len(q)),
        )
        scores = self.cap * torch.tanh(scores / self.cap) if self.cap else scores
        scores[:, (back < 0) | (back >= (self.window or len(q)))] = -torch.inf
        return torch.einsum("hij,jhd->ihd", scores.softmax(-1), v).flatten(1).to(query.dtype)


def do_without_kernels():
    """Whatever would choose or import a kernel gives a dummy. Marlin's own limits stay as they are on a GPU."""
    type(current_platform).check_and_update_config = classmethod(lambda *_: None)
    registry._run_in_subprocess = lambda function: function()
    theirs = attention.Attention
    for module in [module for name, module in sys.modules.items() if name.startswith("vllm.")]:
        if vars(module).get("Attention") is theirs:
            module.Attention = Attention
    fused_moe.config.current_platform = MagicMock(wraps=current_platform, is_cuda_alike=lambda: True)
    for family in ("qwen2_vl", "qwen3_vl"):  # Qwen3.5's text model imports these, and they import torchvision
        for kind in ("image", "video"):
            sys.modules[f"transformers.models.{family}.{kind}_processing_{family}"] = MagicMock()
    for kind in (activation.NewGELU, activation.FastGELU, activation.QuickGELU):
        kind.__init__ = activation.CustomOp.__init__
    types = marlin_utils.scalar_types
    marlin_utils._query_cpu_marlin_supported_quant_types = lambda has_zp, *_: (
        [types.uint4] if has_zp else [types.uint4b8, types.uint8b128]
    )
    found = pkgutil.walk_packages(compressed_tensors.__path__, f"{compressed_tensors.__name__}.")
    names = [each.name for each in found if not each.name.endswith("flydsl")]  # that one needs ROCm
    for module in (auto_awq, auto_gptq, fused_moe.unquantized_fused_moe_method, *map(importlib.import_module, names)):
        for name in [*vars(module)]:
            if re.fullmatch(r"(init|choose)_\w+_kernel", name):
                setattr(module, name, lambda *_, **__: MagicMock(__name__="kernel"))
            elif re.fullmatch(r"select_\w+_moe_backend", name):
                marlin = fused_moe.oracle.int_wna16.WNA16MoEBackend.MARLIN
                setattr(module, name, lambda *_, marlin=marlin, **__: (marlin, MagicMock()))


def codes(words, count):
    """`count` unsigned numbers from each row of words, lowest bits first."""
    stream = (words.long()[..., None] >> torch.arange(8 * words.itemsize) & 1).flatten(1)
    bits = stream.shape[1] // count
    return stream[:, : bits * count].unflatten(1, (count, bits)) @ 2 ** torch.arange(bits), bits


def expanded(held, inputs, layout):
    """The matrix, outputs by inputs, for the tensors of one layer or expert."""
    if "qweight" in held and "awq" in layout:
        outputs, order = held["scales"].shape[1], [0, 4, 1, 5, 2, 6, 3, 7]
        q, zeros = (
            codes(held[n], outputs)[0].unflatten(1, (-1, 8))[..., order].flatten(1).T for n in ("qweight", "qzeros")
        )
        return scaled(q, held["scales"].T, zeros)
    if "qweight" in held:  # it takes the middle code for zero, whatever the file says
        q, bits = codes(held["qweight"].T, inputs)
        return scaled(q - 2 ** (bits - 1), held["scales"].T)
    if "weight_packed" not in held:
        W = held["weight"].float()
        return scaled(W, held["weight_scale"].reshape(len(W), -1)) if "weight_scale" in held else W
    (q, bits), scales = codes(held["weight_packed"], inputs), held["weight_scale"]
    if "weight_global_scale" in held:  # it keeps one for a whole joined matrix
        return scaled(FP4[q], scales.float() / held["weight_global_scale"].max())
    if scales.dtype == torch.uint8:
        return scaled(FP4[q], 2 ** (scales.float() - 127))
    if "weight_zero_point" in held:
        return scaled(q, scales, codes(held["weight_zero_point"].T, len(q))[0].T)
    return scaled(q - 2 ** (bits - 1), scales)


def scaled(q, scales, zeros=None):
    groups = q.unflatten(1, (scales.shape[1], -1)) - (0 if zeros is None else zeros[..., None])
    return (groups.float() * scales.float()[..., None]).flatten(1)


def matrices(model, layout):
    """Those of each linear layer, which from now on multiplies by it, and those of each expert."""
    found = {}
    for name, module in model.named_modules():
        held = dict(module.named_parameters(recurse=False))
        if isinstance(module, fused_moe.RoutedExperts):
            sizes = {"w13": module.moe_config.hidden_dim, "w2": module.moe_config.intermediate_size_per_partition}
            for stack, inputs in sizes.items():
                own = {key.removeprefix(f"{stack}_"): tensor for key, tensor in held.items() if key.startswith(stack)}
                for index in range(module.moe_config.num_experts):
                    expert = {key: tensor[index] for key, tensor in own.items()}
                    found[f"{name}.{index}.{stack}"] = expanded(expert, inputs, layout)
        elif isinstance(module, TABLES):
            W = found[name] = expanded(held, getattr(module, "input_size", None) or module.embedding_dim, layout)
            module.quant_method = MagicMock(
                apply=lambda layer, x, bias=None, W=W: (x.float() @ W.T + (0 if bias is None else bias)).to(x.dtype),
                embedding=lambda layer, ids, W=W: F.embedding(ids, W).bfloat16(),
            )
    return found


@torch.no_grad()
def read(name):
    plainly = {"enforce_eager": True, "compilation_config": {"mode": 0, "custom_ops": ["none"]}}
    arguments = EngineArgs(str(folder / name), dtype="bfloat16", max_model_len=64, skip_tokenizer_init=True, **plainly)
    config = arguments.create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        distributed.init_distributed_environment(1, 0, (folder / f"{name}.rendezvous").as_uri(), 0, "gloo")
        distributed.ensure_model_parallel_initialized(1, 1)
        model = model_loader.utils.initialize_model(config)
        files = model_loader.get_model_loader(config.load_config).get_all_weights(config.model_config, model)
        # Its own list of what it loaded misses some experts, and counts a joined matrix as whole after one part.
        floats = {key: p for key, p in model.named_parameters() if p.is_floating_point() and not OPTIONAL.search(key)}
        for parameter in floats.values():
            parameter.fill_(torch.nan)
        model.load_weights(files)
        if missing := [key for key, p in floats.items() if p.float().isnan().any()]:
            raise ValueError(f"It left {len(missing)} parameters unloaded, such as {missing[0]}.")
        found = matrices(model, config.model_config.quantization)
        if name in job["run"]:
            rows = (model(ids, torch.arange(len(ids)), None) for ids in torch.tensor(job["ids"]))
            found["logits"] = torch.stack([model.compute_logits(hidden) for hidden in rows]).float()
    save_file({key: tensor.contiguous().clone() for key, tensor in found.items()}, folder / f"{name}.safetensors")


do_without_kernels()
importlib.import_module("vllm.model_executor.models.transformers")  # it takes seconds, and every model needs it
gc.freeze()
for name in job["read"]:
    if child := os.fork():  # a model leaves settings behind in its process
        os.waitpid(child, 0)
        continue
    try:
        read(name)
    except Exception:
        (folder / f"{name}.error").write_text(traceback.format_exc())
    os._exit(0)
