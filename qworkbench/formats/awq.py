"""AutoAWQ's GEMM layout, which vLLM and GPTQModel read: 4-bit integers, packed along the outputs.

It holds the codes of any method. AWQ's own channel scales are folded into the layers before, and leave no trace.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from qworkbench.core.errors import some
from qworkbench.formats.common.format import FORMATS
from qworkbench.formats.common.packed import PackedFormat
from qworkbench.formats.common.spec import CheckpointSpec
from qworkbench.formats.common.vllm import llama4_limits
from qworkbench.formats.gptq import float_rules, half_scales, integer_grid
from qworkbench.grids.common.activations import Rounding
from qworkbench.grids.common.packing import pack, unpack
from qworkbench.grids.common.qparams import QuantizedWeight
from qworkbench.grids.common.scheme import Scheme
from qworkbench.models.structure.blocks import Layer
from qworkbench.models.structure.experts import is_expert

BITS = 4
# A word's nibbles, lowest first, hold these of its eight outputs.
WRITTEN = [0, 2, 4, 6, 1, 3, 5, 7]
READ = [WRITTEN.index(output) for output in range(8)]


class Awq(PackedFormat):
    name = "awq"
    summary = "AutoAWQ's GEMM layout: 4-bit integers, alike in every layer"
    rank, vllm_least_group = 2, 32
    runtimes = ("transformers", "vllm")
    bits = (BITS,)
    grids = ("int",)
    readers = ("gptqmodel",)
    joins_layers = True
    markers = ("qweight",)

    def conflicts(self, spec: CheckpointSpec) -> list[str]:
        conflicts, layers = super().conflicts(spec), spec.layers
        inner = [scheme for layer, scheme in layers.items() if not layer.role]
        if widths := sorted({str(scheme.bits) for scheme in inner if scheme.bits != BITS}):
            conflicts.append(f"awq holds only 4 bits, not {some(widths)}. Change the width, or use another format.")
        if len({scheme.group_size for scheme in inner}) > 1:
            conflicts.append("awq has one group size for all layers. Choose one.")
        if any(layer.role for layer in layers):
            conflicts.append("awq cannot hold a quantized head or embeddings. Leave them in float.")
        if names := [layer.name for layer in layers if layer.conv1d]:
            conflicts.append(f"awq's readers do not know Conv1D layers ({some(names, 1)}). Use the format 'gptq'.")
        if names := [layer.name for layer in layers if layer.outputs % 8 and not layer.role]:
            conflicts.append(f"awq needs outputs in multiples of 8, unlike those of {some(names, 1)}. Skip those.")
        return conflicts

    def vllm_limits(self, spec: CheckpointSpec) -> Iterator[str]:
        if any(scheme.group_size is None for layer, scheme in spec.layers.items() if is_expert(layer.name)):
            yield "vLLM reads experts in the awq format only in groups. Set a group size."
        yield from llama4_limits(spec, spec.layers)

    def layer_bytes(self, layer: Layer, scheme: Scheme, dtype: torch.dtype) -> int:
        groups = scheme.groups(layer.inputs)
        return layer.outputs * (layer.inputs + groups) // 2 + 2 * groups * layer.outputs

    def config(self, spec: CheckpointSpec) -> dict[str, Any]:
        return {
            "quant_method": self.name,
            "bits": BITS,
            "group_size": next(iter(spec.layers.values())).group_size or -1,
            "zero_point": True,  # they are always stored; a symmetric grid's are all 8
            "version": "gemm",
            "modules_to_not_convert": spec.unpacked,
            # GPTQModel passes over that list, and would leave those layers without their weights.
            **({"dynamic": rules} if (rules := float_rules(spec)) else {}),
        }

    def encode(self, weight: QuantizedWeight, rounding: Rounding | None = None) -> dict[str, Tensor]:
        zeros = weight.qparams.zero_codes.to(torch.uint8)
        return {"qweight": _packed(weight.codes), "qzeros": _packed(zeros), "scales": half_scales(weight.qparams).T}

    def decode(self, layer: Layer, tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> QuantizedWeight:
        version = str(config.get("version") or config.get("format") or "gemm").lower()
        if version != "gemm" or config.get("bits", BITS) != BITS:
            raise ValueError(f"only 4 bits in the gemm layout are read, and this is {config.get('bits')} in {version}")
        group_size = None if config["group_size"] == -1 else config["group_size"]
        qparams = integer_grid(BITS, group_size, tensors["scales"].T, _unpacked(tensors["qzeros"]))
        return QuantizedWeight(_unpacked(tensors["qweight"]), qparams)


def _packed(codes: Tensor) -> Tensor:
    return pack(codes.T.unflatten(1, (-1, 8))[..., WRITTEN].flatten(1), BITS)


def _unpacked(words: Tensor) -> Tensor:
    return unpack(words, BITS, 8 * words.shape[1]).unflatten(1, (-1, 8))[..., READ].flatten(1).T.contiguous()


FORMATS.add(Awq())
