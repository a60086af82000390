"""The GPTQ layout, which GPTQModel and vLLM read. It can hold GPT-2's `Conv1D` layers.

Its first version stores each zero point minus one, and so cannot hold a zero point of 0. We write that
version for symmetric grids, since every reader knows it, and the second version for the rest.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qworkbench.errors import some
from qworkbench.formats.format import Contents, PackedFormat
from qworkbench.models.structure import Layer
from qworkbench.quant.grid import Grid, QuantizedWeight
from qworkbench.quant.packing import pack, unpack, words_for
from qworkbench.recipe import Scheme


class Gptq(PackedFormat):
    name = "gptq"
    summary = "Packed in the GPTQ layout, for GPTQModel; the one that holds GPT-2"
    bits = (2, 3, 4, 8)
    install = " optimum gptqmodel"
    joins_layers = True
    marker = "qweight"
    config_file = "quantize_config.json"

    def conflicts(self, contents: Contents) -> list[str]:
        conflicts = []
        if widths := sorted({scheme.bits for scheme in contents.values()} - set(self.bits)):
            conflicts.append(
                f"The GPTQ layout holds 2, 3, 4 or 8 bits, not {some([str(bits) for bits in widths])}. "
                "Change the width, or use the format 'dense'."
            )
        if names := [layer.name for layer in contents if layer.inputs % 32 or layer.outputs % 32]:
            conflicts.append(
                f"The GPTQ layout needs sizes that are multiples of 32, unlike those of {some(names, 1)}. "
                "Skip those layers, or use another format."
            )
        if any(layer.end == "embeddings" for layer in contents):
            conflicts.append(
                "The GPTQ layout cannot hold quantized embeddings, nor a head that is tied to them. "
                "Leave them in float, or use another format."
            )
        if len({scheme.symmetric for scheme in contents.values()}) > 1:
            conflicts.append("The GPTQ layout cannot mix symmetric and asymmetric layers. Choose one kind.")
        return conflicts

    def layer_bytes(self, layer: Layer, scheme: Scheme, dtype: torch.dtype) -> int:
        groups = scheme.groups(layer.inputs)
        codes = layer.outputs * words_for(layer.inputs, scheme.bits)
        zeros = groups * words_for(layer.outputs, scheme.bits)
        return 4 * (codes + zeros + layer.inputs) + 2 * groups * layer.outputs

    def config(self, contents: Contents, float_layers: Sequence[str]) -> dict[str, Any]:
        usual = Counter(contents.values()).most_common(1)[0][0]
        dynamic: dict[str, Any] = {f"-:^{re.escape(name)}$": {} for name in float_layers if name != "lm_head"}
        dynamic |= {f"+:^{re.escape(layer.name)}$": _settings(s) for layer, s in contents.items() if s != usual}
        return {
            "quant_method": self.name,
            "checkpoint_format": "gptq" if usual.symmetric else "gptq_v2",
            **_settings(usual),
            "desc_act": False,  # groups are static, so the order of solving leaves no trace
            "lm_head": any(layer.end == "head" for layer in contents),
            **({"dynamic": dynamic} if dynamic else {}),
        }

    def encode(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        grid, scheme, inputs = weight.grid, weight.grid.scheme, weight.codes.shape[1]
        zeros = grid.zero_codes - (1 if scheme.symmetric else 0)
        # Readers expect float16. The rare scale outside its range stays as it is, rather than be rounded.
        fits_half = bool((grid.scales.half().float() == grid.scales.float()).all())
        return {
            "qweight": pack(weight.codes, scheme.bits).T,
            "qzeros": pack(zeros.T.to(torch.uint8), scheme.bits),
            "scales": grid.scales.T.half() if fits_half else grid.scales.T,
            "g_idx": _group_index(inputs, scheme),
        }

    def decode(self, layer: Layer, tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> QuantizedWeight:
        version = config.get("checkpoint_format", "gptq")
        if version not in ("gptq", "gptq_v2"):
            raise ValueError(f"the layout {version!r} is not read")
        rules = config.get("dynamic") or {}
        own = (rule for pattern, rule in rules.items() if re.match(pattern.removeprefix("+:"), layer.name))
        settings = {**config, **next(own, {})}
        scheme = Scheme(settings["bits"], None if settings["group_size"] == -1 else settings["group_size"], False)
        if "g_idx" in tensors and not torch.equal(tensors["g_idx"].int(), _group_index(layer.inputs, scheme)):
            raise ValueError("groups that are scattered by desc_act are not read")

        stored = unpack(tensors["qzeros"], scheme.bits, layer.outputs).T
        zeros = ((stored + (1 if version == "gptq" else 0)) & (2**scheme.bits - 1)).contiguous()
        grid = Grid(scheme, tensors["scales"].T.contiguous(), zeros)
        if settings.get("sym", True) and (zeros == 2 ** (scheme.bits - 1)).all():
            grid = replace(grid, scheme=replace(scheme, symmetric=True), zeros=None)
        return QuantizedWeight(unpack(tensors["qweight"].T, scheme.bits, layer.inputs), grid)


def _settings(scheme: Scheme) -> dict[str, Any]:
    return {"bits": scheme.bits, "group_size": scheme.group_size or -1, "sym": scheme.symmetric}


def _group_index(inputs: int, scheme: Scheme) -> Tensor:
    return torch.arange(inputs, dtype=torch.int32) // (scheme.group_size or inputs)


GPTQ = Gptq()
