"""compressed-tensors' `pack-quantized` layout, which transformers and vLLM read.

Its codes are signed, and packed after adding 2^(b−1): that gives exactly our unsigned codes.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from qworkbench.errors import some
from qworkbench.formats.format import Contents, PackedFormat
from qworkbench.models.structure import Layer
from qworkbench.quant.grid import Grid, QuantizedWeight
from qworkbench.quant.packing import pack, unpack, words_for
from qworkbench.recipe import Scheme

LAYOUT = "pack-quantized"


class CompressedTensors(PackedFormat):
    name = "compressed-tensors"
    summary = "Packed, for transformers and vLLM"
    install = " compressed-tensors"
    marker = "weight_packed"

    def conflicts(self, contents: Contents) -> list[str]:
        if names := [layer.name for layer in contents if layer.conv1d]:
            return [
                f"compressed-tensors cannot hold Conv1D layers ({some(names, 1)}): transformers would load "
                "them as random weights. Use the format 'gptq' or 'dense'."
            ]
        return []

    def cautions(self, contents: Contents) -> list[str]:
        if not any(layer.end == "embeddings" for layer in contents):
            return []
        return [
            "transformers stops with an error at packed embeddings, which a tied head has too. qw.load reads them. "
            "For transformers, leave them in float, or save as 'dense'."
        ]

    def layer_bytes(self, layer: Layer, scheme: Scheme, dtype: torch.dtype) -> int:
        groups = scheme.groups(layer.inputs)
        words = layer.outputs * words_for(layer.inputs, scheme.bits)
        if not scheme.symmetric:
            words += groups * words_for(layer.outputs, scheme.bits)
        return 4 * words + layer.outputs * groups * dtype.itemsize + 2 * torch.int64.itemsize

    def config(self, contents: Contents, float_layers: Sequence[str]) -> dict[str, Any]:
        members: dict[Scheme, list[str]] = {}
        for layer, scheme in contents.items():
            members.setdefault(scheme, []).append(layer.name)
        by_name = len(members) > 1 or any(layer.end for layer in contents)
        groups = {
            f"group_{index}": {
                "targets": names if by_name else ["Linear"],
                "format": LAYOUT,
                "weights": {
                    "type": "int",
                    "num_bits": scheme.bits,
                    "symmetric": scheme.symmetric,
                    "strategy": "group" if scheme.group_size else "channel",
                    "group_size": scheme.group_size,
                },
            }
            for index, (scheme, names) in enumerate(members.items())
        }
        return {
            "quant_method": self.name,
            "format": LAYOUT,
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": list(float_layers),
        }

    def encode(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        grid, bits = weight.grid, weight.grid.scheme.bits
        tensors = {
            "weight_packed": pack(weight.codes, bits),
            "weight_scale": grid.scales,
            "weight_shape": torch.tensor(weight.codes.shape),
        }
        if grid.zeros is not None:
            tensors["weight_zero_point"] = pack(grid.zeros.T, bits).T  # packed along the outputs
        return tensors

    def decode(self, layer: Layer, tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> QuantizedWeight:
        group = _group_of(layer.name, config["config_groups"].values())
        settings = group["weights"]
        if (group.get("format") or config["format"]) != LAYOUT or settings.get("type", "int") != "int":
            raise ValueError(f"only integers in the {LAYOUT} layout are read")
        extras = [group.get("input_activations"), group.get("output_activations"), config.get("kv_cache_scheme")]
        if any(extras) or config.get("transform_config") or "weight_g_idx" in tensors:
            raise ValueError("quantized activations, transforms and scattered groups are not read")
        group_size = settings.get("group_size") if settings.get("strategy") != "channel" else None
        scheme = Scheme(settings["num_bits"], group_size, settings.get("symmetric", True))
        if tensors["weight_packed"].shape[1] != words_for(layer.inputs, scheme.bits):
            raise ValueError(f"its width is not that of {scheme.bits}-bit codes laid end to end")
        zeros = None
        if not scheme.symmetric:
            zeros = unpack(tensors["weight_zero_point"].T, scheme.bits, layer.outputs).T.contiguous()
        codes = unpack(tensors["weight_packed"], scheme.bits, layer.inputs)
        return QuantizedWeight(codes, Grid(scheme, tensors["weight_scale"], zeros))


def _group_of(name: str, groups: Any) -> Mapping[str, Any]:
    """An exact name wins over a regular expression, and that over the class name."""
    for covers in (
        lambda target: target == name,
        lambda target: target.startswith("re:") and re.match(target[3:], name),
        lambda target: target == "Linear",
    ):
        for group in groups:
            if any(map(covers, group["targets"])):
                return group
    raise ValueError("no group of the config covers it")


COMPRESSED_TENSORS = CompressedTensors()
