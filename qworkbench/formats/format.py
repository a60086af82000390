"""What a checkpoint format has to provide."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from qworkbench.models.structure import Layer
from qworkbench.quant.grid import QuantizedWeight
from qworkbench.recipe import Scheme

Contents = Mapping[Layer, Scheme]


class Format:
    """`kind` is "packed", or "simulated" where rounded weights are stored as floats."""

    name: str
    summary: str
    kind: str
    bits: Sequence[int] = range(2, 9)
    install = ""
    joins_layers = False  # whether it is mostly read by runtimes that make one matrix of q, k and v

    def conflicts(self, contents: Contents) -> list[str]:
        """Each reason why these layers cannot be held, with its remedy."""
        return []

    def cautions(self, contents: Contents) -> list[str]:
        """What it can hold of these layers, but its usual readers cannot."""
        return []

    def layer_bytes(self, layer: Layer, scheme: Scheme, dtype: torch.dtype) -> int:
        raise NotImplementedError

    def usage(self, folder: str, contents: Contents) -> str:
        """Python that loads the checkpoint: without qworkbench, where that can be done."""
        if self.cautions(contents):
            return f"import qworkbench as qw\n\nmodel = qw.load({folder!r}).model"
        return (
            f"# pip install transformers{self.install}\n"
            "from transformers import AutoModelForCausalLM, AutoTokenizer\n\n"
            f"model = AutoModelForCausalLM.from_pretrained({folder!r})\n"
            f"tokenizer = AutoTokenizer.from_pretrained({folder!r})"
        )


class PackedFormat(Format):
    """A format that stores the solver's own codes and scales. Its name is the config's `quant_method`."""

    kind = "packed"
    marker: str  # a layer is packed if it has a tensor of this name
    config_file: str | None = None  # where its readers expect a second copy of the config

    def config(self, contents: Contents, float_layers: Sequence[str]) -> dict[str, Any]:
        """The `quantization_config`. `float_layers` are the linear layers that are not quantized."""
        raise NotImplementedError

    def encode(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        raise NotImplementedError

    def decode(self, layer: Layer, tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> QuantizedWeight:
        """Raises ValueError or KeyError for what it cannot read; the caller adds the names."""
        raise NotImplementedError
