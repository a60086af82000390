"""What a checkpoint format has to provide."""

from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from qworkbench.core.errors import SettingError
from qworkbench.core.registry import Registry
from qworkbench.formats.common.spec import CheckpointSpec, Contents
from qworkbench.grids.common.scheme import Scheme
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.loading.original import FloatFile
from qworkbench.models.loading.placement import LoadOptions
from qworkbench.models.loading.source import Source
from qworkbench.models.structure.blocks import Layer
from qworkbench.recipe.recipe import Recipe

FORMATS: Registry["Format"] = Registry("format", "qworkbench.formats", lambda format: format.rank)
USUAL_GROUPS = (32, 64, 128)
USE_OURS = "use the format 'qworkbench'"


class Format:
    """It judges what it is asked to hold, writes it and reads it. Most are a `PackedFormat`, which does the I/O."""

    name: str
    summary: str
    kind = "packed"  # or "simulated", where rounded weights are stored as floats
    rank = 10  # its place in lists, and among the formats that may be chosen unasked
    bits: Sequence[int] = range(2, 9)  # the widths of the plain integers that it holds
    grids: Sequence[str] | None = None  # None: all of them
    scatters = False  # whether it has an index of groups, as `desc_act` needs
    holds_unused = True  # the source's tensors that the model does not run
    joins_layers = False  # whether it is mostly read by runtimes that make one matrix of q, k and v
    runtimes: Sequence[str] = ()  # those that know it, by the names that `runtime=` takes
    readers: Sequence[str] = ()  # the packages that transformers needs for it
    packs_tables = False  # whether its runtimes expect the embeddings and the head to be quantized too
    vllm_bits: Sequence[int] | None = None  # if vLLM takes fewer widths than it holds
    vllm_least_group = 16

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
        if not self.scatters and any(scheme.scattered for scheme in spec.layers.values()):
            conflicts.append(f"{self.name} cannot hold groups that were scattered by desc_act. Use the format 'gptq'.")
        return conflicts

    def unheld(self, spec: CheckpointSpec) -> list[str]:
        """What it cannot say of how the model runs."""
        return spec.simulations

    def layer_bytes(self, layer: Layer, scheme: Scheme, dtype: torch.dtype) -> int:
        """The bytes of one layer's tensors in this format. `dtype` is the model's."""
        raise NotImplementedError

    def choices(self, layer: Layer) -> list[Scheme]:
        """The schemes among which a size chooses for this layer. By default, integers in the usual groups."""
        groups = [*(group for group in USUAL_GROUPS if layer.inputs % group == 0), None]
        return [Scheme(bits, group, symmetric) for bits in self.bits for group in groups for symmetric in (True, False)]

    def holds(self, config: PreTrainedConfig, layer: Layer, scheme: Scheme) -> bool:
        """Whether one of its `choices` is open to this layer in this family."""
        return True

    def skipping(self, recipe: Recipe, config: PreTrainedConfig) -> Recipe:
        """The recipe, with the layers skipped that this format holds only in float."""
        return recipe

    def other_bytes(self, loaded: LoadedModel, spec: CheckpointSpec) -> int:
        """The most that the weight files take besides the `layer_bytes` of `spec.layers`. `loaded` is the original."""
        raise SettingError(f"{self.name} does not pack its weights, so it fits no size.", "Choose another format.")

    def presets(self, loaded: LoadedModel, layers: Sequence[Layer]) -> Mapping[str, Contents]:
        """By name, what the presets of this format's own tool would make of these layers, where that is known."""
        return {}

    def decoding_cost(self, scheme: Scheme) -> float:
        """The time for which its runtime works on one weight, in any one unit. It is asked only if it has presets."""
        raise NotImplementedError

    def is_usual(self, spec: CheckpointSpec) -> bool:
        """Whether it may be chosen for this when no format is named."""
        return False

    def why_chosen(self, spec: CheckpointSpec) -> list[str]:
        """A notice, if it would be a surprise that it was chosen."""
        return []

    def owns(self, grid: str) -> bool:
        """Whether a recipe on this grid is meant for this format."""
        return False

    def adapt(self, recipe: Recipe, model: PreTrainedModel) -> Recipe:
        """The recipe, with whatever this format does to a model unasked. So that is measured too."""
        return recipe

    def tailor(self, recipe: Recipe) -> Recipe:
        """The recipe, on this format's own grids if they can take the place of plain integers."""
        return recipe

    def prepare(self, loaded: LoadedModel, recipe: Recipe | None) -> LoadedModel:
        """The model as it will be stored. A variant whose recipe was adapted is left as it is."""
        return loaded

    def notices(self, loaded: LoadedModel, recipe: Recipe | None) -> list[str]:
        """What `prepare` would change."""
        return []

    def write_weights(self, loaded: LoadedModel, spec: CheckpointSpec, folder: Path, hidden: bool = False) -> None:
        """As much as it takes to load the model, read back and compared. If `hidden`, transformers must not find it."""
        raise NotImplementedError

    def write(self, loaded: LoadedModel, spec: CheckpointSpec, folder: Path, hidden: bool) -> list[str]:
        """The weights, and whatever else the format has. Returns a notice for each thing that it could not carry."""
        self.write_weights(loaded, spec, folder, hidden)
        return []

    def as_written(self, spec: CheckpointSpec, folder: Path) -> CheckpointSpec:
        """The spec, with whatever only writing has settled."""
        return spec

    def open(self, where: str | PathLike[str], options: LoadOptions) -> tuple[LoadedModel, Source, str] | None:
        """For a format that no config.json announces: the model, its place and its file, if `where` means one."""
        return None

    def files_of(self, name: str) -> list[str]:
        """All the files of the model that `open` found in the file `name`."""
        return [name]

    def float_file(self, where: str | PathLike[str]) -> FloatFile | None:
        """Likewise, for the original of a study. It raises if the file is quantized."""
        return None

    def second_try(self, folder: str, options: Mapping[str, Any]) -> Mapping[str, Any] | None:
        """The options with which people load it in transformers once the plain way has failed."""
        return None

    def vllm_limits(self, spec: CheckpointSpec) -> Iterator[str]:
        """What vLLM refuses or misreads in this format alone."""
        return iter(())

    def in_transformers(self, spec: CheckpointSpec) -> Mapping[str, str]:
        """What `from_pretrained` has to be told."""
        return {}

    def commands(self, folder: str, spec: CheckpointSpec) -> list[str]:
        """How to run it from a shell."""
        return []


def default_format(spec: CheckpointSpec) -> Format:
    """The first usual format that holds all of it."""
    return next(format for format in FORMATS.values() if format.is_usual(spec) and not format.conflicts(spec))
