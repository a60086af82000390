"""GGUF, llama.cpp's format: one file with the weights, the model's shape, its tokenizer and its chat template."""

import torch

from qworkbench.core.errors import some
from qworkbench.formats.format import Format, unscattered
from qworkbench.formats.gguf.architectures import architecture_conflicts
from qworkbench.formats.gguf.blocks import TYPES, block_bytes, block_grid
from qworkbench.formats.gguf.vocabulary import tokenizer_conflicts
from qworkbench.formats.spec import CheckpointSpec
from qworkbench.grids.scheme import Scheme
from qworkbench.models.structure.blocks import Layer

GGUF_FILE = "model.gguf"


class Gguf(Format):
    name = "gguf"
    summary = "One GGUF file, with its tokenizer and chat template"
    kind = "packed"
    bits = (4, 5, 8)
    grids = ("int", *TYPES)
    readers = ("gguf",)

    def conflicts(self, spec: CheckpointSpec) -> list[str]:
        conflicts = [*super().conflicts(spec), *unscattered(self.name, spec), *architecture_conflicts(spec.config)]
        integers = {layer: s for layer, s in spec.layers.items() if s.grid == "int" and not s.float_zeros}
        if widths := sorted({str(scheme.bits) for scheme in integers.values() if scheme.bits not in self.bits}):
            conflicts.append(
                f"gguf holds plain integers of 4, 5 or 8 bits, not {some(widths)}. Change the width, or use one of "
                f"its own grids: {', '.join(TYPES)}."
            )
        if not all(scheme.symmetric for scheme in integers.values()):
            conflicts.append("gguf would have to round whole zero points into its offsets. Use grid='q4_1'.")
        if names := [layer.name for layer, scheme in integers.items() if (scheme.group_size or layer.inputs) % 32]:
            conflicts.append(
                f"gguf needs groups that are multiples of 32, unlike those of {some(names, 1)}. "
                "Change the group size, or skip layers that it cannot divide."
            )
        return conflicts + tokenizer_conflicts(spec.tokenizer, spec.config)

    def layer_bytes(self, layer: Layer, scheme: Scheme, dtype: torch.dtype) -> int:
        grid = block_grid(scheme)
        if grid is None:
            return scheme.stored_bits(layer.outputs, layer.inputs, 16) // 8
        return block_bytes(grid, layer.outputs, layer.inputs)


GGUF = Gguf()
