"""AWQ's scales and clipping ratios in files, so that a later job can start from them.

Both are safetensors, keyed by layer name. A layer's scales are (inputs,), and its ratios (2, outputs, groups): how far
the low and the high end of each group's range are shrunk.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from qworkbench.core.errors import SettingError, first_line
from qworkbench.core.files import expanded

FINDINGS_VERSION = 1
_AGAIN = "Save it again from this model, with the same groups."


def findings_bytes(tensors: Mapping[str, Tensor], kind: str) -> bytes:
    """kind: "scales" or "clips"."""
    copies = {name: tensor.to("cpu", torch.float32, copy=True).contiguous() for name, tensor in tensors.items()}
    return save(copies, {"kind": kind, "version": str(FINDINGS_VERSION)})


def read_finding(path: str | Path, kind: str, layer: str, shape: Sequence[int]) -> Tensor | None:
    """None if the job that wrote the file left this layer alone."""
    try:
        with safe_open(expanded(path), "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("kind") != kind:
                raise SettingError(f"{path} does not hold AWQ's {kind}.", _AGAIN)
            if metadata.get("version") != str(FINDINGS_VERSION):
                raise SettingError(f"{path} is of a version that this release does not read.", "Upgrade qworkbench.")
            tensor = file.get_tensor(layer).float() if layer in set(file.keys()) else None
    except (OSError, SafetensorError) as error:
        raise SettingError(f"AWQ's {kind} cannot be read from {path}: {first_line(error)}.", _AGAIN) from error
    if tensor is not None and (tensor.shape != tuple(shape) or not (tensor.isfinite() & (tensor > 0)).all()):
        raise SettingError(f"In {path}, the {kind} of {layer} are not {tuple(shape)} positive numbers.", _AGAIN)
    return tensor
