"""Expand a release in FP8 or MXFP4 to floats. Many models are published in no other form."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from qworkbench.core.errors import ModelError, first_line
from qworkbench.models.loading.spool import Spool

_KINDS = {"fp8": "FP8", "fbgemm_fp8": "FP8", "mxfp4": "MXFP4"}
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
# Despite the first one's name, a weight is multiplied by either.
_SCALES = ("_scale_inv", "_scale")
# These say how a runtime rounds activations, which a float model does not do.
_OF_ACTIVATIONS = ("activation_scale", ".input_scale", ".input_scale_ub", ".k_scale", ".v_scale", ".kv_scale")
GROUPS_AT_ONCE = 2**18


def release_kind(config: PreTrainedConfig) -> str | None:
    """FP8 or MXFP4, if that is how the config says that its weights are stored."""
    settings = getattr(config, "quantization_config", None)
    if not isinstance(settings, Mapping):
        return None
    return "FP8" if settings.get("format") == "float-quantized" else _KINDS.get(str(settings.get("quant_method")))


def expanded_tensors(
    tensors: Mapping[str, Tensor], settings: Mapping[str, Any], dtype: torch.dtype, model: str, spool: Spool
) -> dict[str, Tensor]:
    """Without their scales. `settings` is the `quantization_config`."""
    floats = {name: tensor for name, tensor in tensors.items() if not name.endswith(_OF_ACTIVATIONS)}
    for name in list(floats):
        try:
            if name.endswith("_blocks"):
                stem = name.removesuffix("_blocks")
                floats[stem] = spool.add(_from_mxfp4(floats.pop(name), floats.pop(f"{stem}_scales"), dtype))
            elif found := [name + suffix for suffix in _SCALES if name + suffix in floats]:
                block = settings.get("weight_block_size")
                floats[name] = spool.add(_from_fp8(floats[name], floats.pop(found[0]), block, dtype))
            elif tensors[name].dtype in _FP8:
                raise KeyError(name)
        except (KeyError, ValueError, RuntimeError, AssertionError, TypeError) as error:
            reason = "its scales are missing" if isinstance(error, KeyError) else first_line(error)
            raise ModelError(
                f"In {model}, {name} cannot be expanded: {reason}.", "Fetch it again, or start from a float release."
            ) from error
    return floats


def _from_fp8(codes: Tensor, scales: Tensor, block: list[int] | None, dtype: torch.dtype) -> Tensor:
    """A scale serves a matrix, a row or a block. transformers' dequantizer cannot take a block that is cut short."""
    if codes.dtype not in _FP8:
        raise ValueError(f"it has scales, and is held in {codes.dtype}")
    scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()  # a bare exponent
    scales = scales.reshape(*scales.shape, *[1] * (codes.dim() - scales.dim()))
    for axis, side in zip((-2, -1), block or (None, None), strict=True):
        length, count = codes.shape[axis], scales.shape[axis]
        if count not in (1, length):
            side = side or length // count
            if -(-length // side) != count:
                raise ValueError(f"{count} scales do not cover {length} weights in blocks of {side}")
            scales = scales.repeat_interleave(side, axis).narrow(axis, 0, length)
    return codes.float().mul_(scales).to(dtype)


def _from_mxfp4(blocks: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    return convert_moe_packed_tensors(blocks, scales, dtype=dtype, rows_per_chunk=GROUPS_AT_ONCE)
