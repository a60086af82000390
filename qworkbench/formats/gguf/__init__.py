"""GGUF, llama.cpp's format: one file with the weights, the model's shape, its tokenizer and its chat template."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from qworkbench.core.errors import some
from qworkbench.formats.common.format import FORMATS, Format
from qworkbench.formats.common.spec import CheckpointSpec, Contents
from qworkbench.formats.gguf.architectures import architecture_conflicts
from qworkbench.formats.gguf.blocks import block_bytes, block_grid, gguf_grids
from qworkbench.formats.gguf.defaults import (
    float_embeddings,
    on_gguf_grids,
    with_gguf_embeddings,
    with_packed_embeddings,
)
from qworkbench.formats.gguf.limits import layer_conflicts, moves_in_blocks, with_float_latents
from qworkbench.formats.gguf.mmproj import PREFIX, mmproj_bytes, write_mmproj
from qworkbench.formats.gguf.original import float_gguf
from qworkbench.formats.gguf.parts import part_names, written_parts
from qworkbench.formats.gguf.reader import find_gguf, read_gguf
from qworkbench.formats.gguf.sizes import other_bytes, preset_contents
from qworkbench.formats.gguf.vocabulary import tokenizer_conflicts
from qworkbench.formats.gguf.writer import write_gguf, write_gguf_weights
from qworkbench.grids import GRIDS
from qworkbench.grids.common.scheme import Scheme
from qworkbench.layers.embeddings import is_tied
from qworkbench.layers.packed_linear import packed_layers
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.loading.original import FloatFile
from qworkbench.models.loading.placement import LoadOptions
from qworkbench.models.loading.source import Source
from qworkbench.models.structure.blocks import Layer
from qworkbench.recipe.recipe import Recipe

# llama.cpp's time for one weight, with AVX2, as benchmarks/gguf_speed.py gives it. Lattices save bytes and cost time.
DECODING_COSTS = {
    **{"q4_0": 1.0, "q4_1": 1.31, "q5_0": 1.56, "q5_1": 1.30, "q8_0": 1.56},
    **{"q2_k": 0.73, "q3_k": 1.03, "q4_k": 0.85, "q5_k": 1.24, "q6_k": 1.40},
    **{"iq4_nl": 0.95, "iq4_xs": 1.18, "iq3_s": 2.65, "iq3_xxs": 1.80, "iq2_s": 1.66, "iq2_xs": 1.68, "iq2_xxs": 1.80},
}


class Gguf(Format):
    name = "gguf"
    summary = "One GGUF file, with its tokenizer and chat template"
    rank, holds_unused = 3, False
    runtimes = ("transformers", "llama.cpp")
    packs_tables = True
    bits = (4, 5, 8)
    readers = ("gguf",)

    @property
    def grids(self) -> Sequence[str]:  # type: ignore[override]
        return ("int", *gguf_grids())

    def conflicts(self, spec: CheckpointSpec) -> list[str]:
        conflicts = [*super().conflicts(spec), *architecture_conflicts(spec.config, spec.tied)]
        conflicts += layer_conflicts(spec)
        integers = {layer: s for layer, s in spec.layers.items() if s.kind.plain and not s.float_zeros}
        if widths := sorted({str(scheme.bits) for scheme in integers.values() if scheme.bits not in self.bits}):
            conflicts.append(
                f"gguf holds plain integers of 4, 5 or 8 bits, not {some(widths)}. Change the width, or use one of "
                f"its own grids: {', '.join(gguf_grids())}."
            )
        if not all(scheme.symmetric for scheme in integers.values()):
            conflicts.append("gguf would have to round whole zero points into its offsets. Use grid='q4_1'.")
        if names := [layer.name for layer, scheme in integers.items() if (scheme.group_size or layer.inputs) % 32]:
            conflicts.append(
                f"gguf needs groups that are multiples of 32, unlike those of {some(names, 1)}. "
                "Change the group size, or skip layers that it cannot divide."
            )
        return conflicts + tokenizer_conflicts(spec.tokenizer, spec.config.get_text_config())

    def layer_bytes(self, layer: Layer, scheme: Scheme, dtype: torch.dtype) -> int:
        grid = block_grid(scheme)
        if grid is None:
            return scheme.stored_bits(layer.outputs, layer.inputs, 16) // 8
        return block_bytes(grid, layer.outputs, layer.inputs)

    def choices(self, layer: Layer) -> list[Scheme]:
        return [Scheme.of_grid(name) for name in gguf_grids() if layer.inputs % GRIDS[name].block == 0]

    def holds(self, config: PreTrainedConfig, layer: Layer, scheme: Scheme) -> bool:
        return moves_in_blocks(config, layer, scheme)

    def skipping(self, recipe: Recipe, config: PreTrainedConfig) -> Recipe:
        return with_float_latents(recipe, config)

    def other_bytes(self, loaded: LoadedModel, spec: CheckpointSpec) -> int:
        return other_bytes(loaded, spec.layers) + mmproj_bytes(loaded)

    def presets(self, loaded: LoadedModel, layers: Sequence[Layer]) -> Mapping[str, Contents]:
        config = loaded.model.config
        unwritten = architecture_conflicts(config, is_tied(loaded.model))
        unwritten += tokenizer_conflicts(loaded.tokenizer, config.get_text_config())
        return {} if unwritten else preset_contents(loaded, layers)

    def decoding_cost(self, scheme: Scheme) -> float:
        return DECODING_COSTS.get(str(block_grid(scheme)), max(DECODING_COSTS.values()))

    def is_usual(self, spec: CheckpointSpec) -> bool:
        return any(self.owns(scheme.grid) for scheme in spec.layers.values())

    def owns(self, grid: str) -> bool:
        return GRIDS[grid].gguf is not None

    def adapt(self, recipe: Recipe, model: PreTrainedModel) -> Recipe:
        return with_gguf_embeddings(self.skipping(recipe, model.config), model)

    def tailor(self, recipe: Recipe) -> Recipe:
        return on_gguf_grids(recipe)

    def prepare(self, loaded: LoadedModel, recipe: Recipe | None) -> LoadedModel:
        return with_packed_embeddings(loaded, recipe)

    def notices(self, loaded: LoadedModel, recipe: Recipe | None) -> list[str]:
        if not packed_layers(loaded.model) or not (roles := float_embeddings(loaded.model, recipe)):
            return []
        return [
            f"The file holds the {' and the '.join(roles)} in Q8_0, GGUF's default, and the variant has them in float. "
            "To measure exactly what is saved, use one of GGUF's grids, such as grid='q4_0'."
        ]

    def write_weights(self, loaded: LoadedModel, spec: CheckpointSpec, folder: Path, hidden: bool = False) -> None:
        write_gguf_weights(loaded, folder / f"{spec.stem}.gguf")

    def write(self, loaded: LoadedModel, spec: CheckpointSpec, folder: Path, hidden: bool) -> list[str]:
        return write_gguf(loaded, folder / f"{spec.stem}.gguf") + write_mmproj(loaded, folder, spec.stem)

    def as_written(self, spec: CheckpointSpec, folder: Path) -> CheckpointSpec:
        files = written_parts(folder / f"{spec.stem}.gguf")
        return replace(
            spec, stem=files[0].stem, parts=len(files), tower_file=next((p.name for p in folder.glob(f"{PREFIX}*")), "")
        )

    def open(self, where: str | PathLike[str], options: LoadOptions) -> tuple[LoadedModel, Source, str] | None:
        return (read_gguf(*found, options), *found) if (found := find_gguf(where)) else None

    def files_of(self, name: str) -> list[str]:
        return part_names(name)

    def float_file(self, where: str | PathLike[str]) -> FloatFile | None:
        return float_gguf(where)

    def in_transformers(self, spec: CheckpointSpec) -> Mapping[str, str]:
        return {"gguf_file": f"{spec.stem}.gguf"}

    def commands(self, folder: str, spec: CheckpointSpec) -> list[str]:
        name = re.sub(r"[^a-z0-9]+", "-", Path(folder).name.lower()).strip("-") or "model"
        tower = spec.tower_file and f" --mmproj {shlex.quote(f'{folder}/{spec.tower_file}')}"
        return [
            f"In llama.cpp: llama-cli -m {shlex.quote(f'{folder}/{spec.stem}.gguf')}{tower}",
            f"In Ollama: ollama create {name} -f {shlex.quote(f'{folder}/Modelfile')}",
        ]


FORMATS.add(Gguf())
