"""The GPTQ layout, which GPTQModel and vLLM read. It can hold GPT-2's `Conv1D` layers.

Its first version stores each zero point minus one, and so cannot hold a zero point of 0. We write that
version for symmetric grids, since every reader knows it, and the second version for the rest.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qworkbench.core.errors import some
from qworkbench.formats.common.format import FORMATS
from qworkbench.formats.common.packed import PackedFormat
from qworkbench.formats.common.spec import CheckpointSpec
from qworkbench.formats.common.vllm import JOINED, llama4_limits
from qworkbench.grids.common.activations import Rounding
from qworkbench.grids.common.packing import pack, unpack, words_for
from qworkbench.grids.common.qparams import QParams, QuantizedWeight
from qworkbench.grids.common.scheme import Scheme
from qworkbench.models.structure.blocks import Layer
from qworkbench.models.structure.experts import experts_path


class Gptq(PackedFormat):
    name = "gptq"
    summary = "The GPTQ layout: integers of 2, 3, 4 or 8 bits. It holds GPT-2"
    rank, scatters = 1, True
    runtimes = ("transformers", "vllm")
    bits = (2, 3, 4, 8)
    vllm_bits: Sequence[int] = (4, 8)
    grids = ("int",)
    readers = ("optimum", "gptqmodel")
    joins_layers = True
    markers = ("qweight",)
    config_file = "quantize_config.json"

    def conflicts(self, spec: CheckpointSpec) -> list[str]:
        conflicts, contents = super().conflicts(spec), spec.layers
        if widths := sorted({scheme.bits for scheme in contents.values()} - set(self.bits)):
            conflicts.append(
                f"The GPTQ layout holds 2, 3, 4 or 8 bits, not {some([str(bits) for bits in widths])}. "
                "Change the width, or use another format."
            )
        if names := [layer.name for layer in contents if layer.inputs % 32 or layer.outputs % 32]:
            conflicts.append(
                f"The GPTQ layout needs sizes that are multiples of 32, unlike those of {some(names, 1)}. "
                "Skip those layers, or use another format."
            )
        if spec.has_packed_embeddings:
            conflicts.append(
                "The GPTQ layout cannot hold quantized embeddings, nor a head that is tied to them. "
                "Leave them in float, or use another format."
            )
        if len({scheme.symmetric for scheme in contents.values()}) > 1:
            conflicts.append("The GPTQ layout cannot mix symmetric and asymmetric layers. Choose one kind.")
        return conflicts

    def is_usual(self, spec: CheckpointSpec) -> bool:
        return True

    def why_chosen(self, spec: CheckpointSpec) -> list[str]:
        conv1d = any(layer.conv1d for layer in spec.layers)
        return ["Saved in the GPTQ layout, since compressed-tensors cannot hold Conv1D layers."] if conv1d else []

    def stems(self, config: Mapping[str, Any]) -> list[str]:
        """With AutoGPTQ's own."""
        usual = f"gptq_model-{config.get('bits')}bit-{config.get('group_size')}g"
        return [*super().stems(config), config.get("model_file_base_name") or usual, usual]

    def vllm_limits(self, spec: CheckpointSpec) -> Iterator[str]:
        schemes = spec.layers.values()
        if not {scheme.group_size for scheme in schemes} <= {None, 32, 64, 128}:
            yield "In the GPTQ layout, vLLM needs groups of 32, 64 or 128, or a channel. Change the group size."
        if any(scheme.bits not in self.vllm_bits for scheme in schemes):
            yield "vLLM reads the GPTQ layout only at 4 or 8 bits. Change the width."
        if not all(scheme.symmetric for scheme in schemes):
            yield "vLLM reads the GPTQ layout only with symmetric grids. Leave symmetric out, or use the format 'awq'."
        if any(scheme.scattered for scheme in schemes):
            yield "vLLM refuses groups that were scattered by desc_act. Quantize the original here."
        if spec.family == "granitemoehybrid" and any(".mamba." in layer.name for layer in spec.layers):
            yield "In the GPTQ layout, vLLM does not find this model's packed Mamba layers. Use compressed-tensors."
        yield from llama4_limits(spec, spec.layers)

    def layer_bytes(self, layer: Layer, scheme: Scheme, dtype: torch.dtype) -> int:
        groups = scheme.groups(layer.inputs)
        codes = layer.outputs * words_for(layer.inputs, scheme.bits)
        zeros = groups * words_for(layer.outputs, scheme.bits)
        return 4 * (codes + zeros + layer.inputs) + 2 * groups * layer.outputs

    def config(self, spec: CheckpointSpec) -> dict[str, Any]:
        contents = {layer: replace(scheme, scattered=False) for layer, scheme in spec.layers.items()}
        usual = Counter(contents.values()).most_common(1)[0][0]
        dynamic = float_rules(spec)
        for layer, scheme in contents.items():
            # vLLM looks up all of a block's experts at once, by the module that holds them.
            names = [*filter(None, (layer.name, experts_path(layer.name)))] if scheme != usual else []
            dynamic |= {f"+:{_pattern(name)}": _settings(scheme) for name in spec.with_file_names(names)}
        return {
            "quant_method": self.name,
            "checkpoint_format": "gptq" if usual.symmetric else "gptq_v2",
            **_settings(usual),
            # Our own groups are static, so the order of solving leaves no trace.
            "desc_act": any(scheme.scattered for scheme in spec.layers.values()),
            "lm_head": any(layer.role == "head" for layer in contents),
            **({"dynamic": dynamic} if dynamic else {}),
        }

    def encode(self, weight: QuantizedWeight, rounding: Rounding | None = None) -> dict[str, Tensor]:
        qparams, scheme, inputs = weight.qparams, weight.qparams.scheme, weight.codes.shape[1]
        zeros = qparams.zero_codes - (1 if scheme.symmetric else 0)
        groups = torch.arange(inputs, dtype=torch.int32, device=zeros.device) // (scheme.group_size or inputs)
        return {
            "qweight": pack(weight.in_place(weight.codes), scheme.bits).T,
            "qzeros": pack(zeros.T.to(torch.uint8), scheme.bits),
            "scales": half_scales(qparams).T,
            "g_idx": weight.in_place(groups),
        }

    def decode(self, layer: Layer, tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> QuantizedWeight:
        """A layer's own tensors say how wide it is and how it is grouped, so the config's patterns are never run."""
        version = config.get("checkpoint_format") or config.get("format") or "gptq"
        if version not in ("gptq", "gptq_v2") or config.get("is_marlin_format"):
            raise ValueError(f"the layout {version!r} is not read")
        words, scales = tensors["qweight"], tensors["scales"].T
        row_bytes = len(words) * words.itemsize
        bits = next((b for b in (config["bits"], *self.bits) if 4 * words_for(layer.inputs, b) == row_bytes), None)
        if bits not in self.bits:
            raise ValueError("its size is not that of 2, 3, 4 or 8-bit codes")
        zeros = _zeros(tensors["qzeros"], bits, layer.outputs, version, config)
        if zeros.shape != scales.shape:
            raise ValueError("its scales and zero points differ in shape")
        size = layer.inputs if config["group_size"] == -1 else config["group_size"]
        group_of = tensors["g_idx"].long() if "g_idx" in tensors else torch.arange(layer.inputs) // size
        if group_of.shape != (layer.inputs,) or group_of.min() < 0 or group_of.max() >= scales.shape[1]:
            raise ValueError("its g_idx does not give each input a group")

        # Sorted, each group is a run of neighbours. If the last is short, all are cut into equal parts.
        order, size = group_of.argsort(stable=True), math.gcd(*group_of.bincount().tolist())
        parts, per_channel = group_of[order][::size], size == layer.inputs != config["group_size"]
        qparams = integer_grid(
            bits, None if per_channel else size, scales[:, parts], zeros[:, parts], config.get("sym")
        )
        codes = unpack(words.T, bits, layer.inputs)
        return QuantizedWeight.reordered(codes, qparams, order)


def float_rules(spec: CheckpointSpec) -> dict[str, Any]:
    """The entries of `dynamic` that tell GPTQModel which layers are not packed."""
    return {f"-:{_pattern(name)}": {} for name in spec.unpacked if name != "lm_head"}


def half_scales(qparams: QParams) -> Tensor:
    """Readers expect float16. The rare scale outside its range stays as it is, rather than be rounded."""
    return (
        qparams.scales.half() if torch.equal(qparams.scales.half().float(), qparams.scales.float()) else qparams.scales
    )


def integer_grid(bits: int, group_size: int | None, scales: Tensor, zeros: Tensor, said: bool | None = None) -> QParams:
    """Symmetric if every zero point is the middle code, unless the checkpoint has `said` that it is not."""
    symmetric = said is not False and bool((zeros == 2 ** (bits - 1)).all())
    return QParams(Scheme(bits, group_size, symmetric), scales.contiguous(), None if symmetric else zeros.contiguous())


def _zeros(words: Tensor, bits: int, outputs: int, version: str, config: Mapping[str, Any]) -> Tensor:
    if version == "gptq_v2":
        return unpack(words, bits, outputs).T
    if bits != 3 and words.dtype == torch.int32 and "gptqmodel" in str(config.get("meta")).lower():
        # GPTQModel takes the ones off a whole word at once, so a zero point of 0 borrows from its neighbour.
        return unpack(words + pack(torch.ones(1, 32 // bits, dtype=torch.uint8), bits), bits, outputs).T
    return (unpack(words, bits, outputs).T + 1) & (2**bits - 1)


def _settings(scheme: Scheme) -> dict[str, Any]:
    return {"bits": scheme.bits, "group_size": scheme.group_size or -1, "sym": scheme.symmetric}


def _pattern(name: str) -> str:
    parent, dot, own = name.rpartition(".")
    # vLLM looks a layer's rule up by the name of the matrix that it is joined into.
    joined = [whole for whole, parts in JOINED.items() if own == parts[0]]
    ending = f"({'|'.join([own, *joined])})" if joined else re.escape(own)
    return f"^{re.escape(parent + dot)}{ending}$"


GPTQ = FORMATS.add(Gptq())
