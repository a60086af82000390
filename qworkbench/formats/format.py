"""What a checkpoint format has to provide."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from qworkbench.formats.spec import CheckpointSpec
from qworkbench.grids.activations import Rounding
from qworkbench.grids.qparams import QuantizedWeight
from qworkbench.grids.scheme import Scheme
from qworkbench.models.structure.blocks import Layer

# vLLM makes one matrix of each of these sets, under this name.
JOINED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "w13": ("w1", "w3"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
}
USE_OURS = "use the format 'qworkbench'"


class Format:
    """`kind` is "packed", or "simulated" where rounded weights are stored as floats.

    `bits` are the widths of the plain integers that it holds.
    """

    name: str
    summary: str
    kind: str
    bits: Sequence[int] = range(2, 9)
    grids: Sequence[str] | None = None  # None: all of them
    readers: Sequence[str] = ()  # the packages that transformers needs for it
    joins_layers = False  # whether it is mostly read by runtimes that make one matrix of q, k and v

    def conflicts(self, spec: CheckpointSpec) -> list[str]:
        """Each reason why this cannot be held, with its remedy."""
        conflicts = []
        if unheld := self.unheld(spec):
            conflicts.append(f"{self.name} cannot hold {' or '.join(unheld)}. Leave that out, or {USE_OURS}.")
        if self.grids is not None:
            if others := sorted({scheme.grid for scheme in spec.layers.values()} - {*self.grids}):
                conflicts.append(f"{self.name} has no grid {' or '.join(others)}. Change the grid, or {USE_OURS}.")
            if any(scheme.float_zeros for scheme in spec.layers.values()):
                conflicts.append(f"{self.name} cannot hold fractional zero points. Use whole ones, or {USE_OURS}.")
        return conflicts

    def unheld(self, spec: CheckpointSpec) -> list[str]:
        """What it cannot say of how the model runs."""
        return spec.simulations

    def layer_bytes(self, layer: Layer, scheme: Scheme, dtype: torch.dtype) -> int:
        raise NotImplementedError


class PackedFormat(Format):
    """A safetensors layout for the solver's own codes and scales. Its name is the config's `quant_method`."""

    kind = "packed"
    markers: Sequence[str]  # a layer is packed if it has a tensor of one of these names
    stem = "model"  # of the files that hold the tensors
    config_file: str | None = None  # where its readers expect a second copy of the config

    def conflicts(self, spec: CheckpointSpec) -> list[str]:
        empty = [] if spec.layers or self.grids is None else ["There are no packed layers. Use the format 'dense'."]
        return [*super().conflicts(spec), *empty]

    def stacks_float_experts(self, spec: CheckpointSpec) -> bool:
        """Whether they stay in the model's 3-D parameters, rather than as the family's own files have them."""
        return False

    def config(self, spec: CheckpointSpec) -> dict[str, Any]:
        """The `quantization_config`."""
        raise NotImplementedError

    def encode(self, weight: QuantizedWeight, rounding: Rounding | None = None) -> dict[str, Tensor]:
        """`rounding` is that of the layer's input."""
        raise NotImplementedError

    def decode(self, layer: Layer, tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> QuantizedWeight:
        """Raises ValueError or KeyError for what it cannot read; the caller adds the names."""
        raise NotImplementedError

    def rounding(self, layer: Layer, tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> Rounding | None:
        """How the checkpoint says that the layer's input is rounded."""
        return None


def unscattered(name: str, spec: CheckpointSpec) -> list[str]:
    """The conflict of a format that has no group index."""
    if any(scheme.scattered for scheme in spec.layers.values()):
        return [f"{name} cannot hold groups that were scattered by desc_act. Use the format 'gptq'."]
    return []
