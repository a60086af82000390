"""Where a checkpoint will run. A runtime reads some formats, and not all that each of them can hold."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from qworkbench.core.errors import SettingError, choices
from qworkbench.formats.common.format import FORMATS, Format, default_format
from qworkbench.formats.common.packed import PackedFormat
from qworkbench.formats.common.saved import Readers
from qworkbench.formats.common.spec import CheckpointSpec
from qworkbench.formats.common.trial import try_in_transformers
from qworkbench.formats.common.vllm import vllm_limits
from qworkbench.grids import Scheme
from qworkbench.models.structure.blocks import Layer
from qworkbench.models.structure.experts import is_expert


@dataclass(frozen=True)
class Runtime:
    """`limits` gives each thing that it refuses, in a format that it knows. `how` says why we believe that it runs.

    joins_layers: q, k and v have to be stored alike. joins_all_experts: so do the experts of all blocks.
    stacks_projections: each projection of a block's experts is a tensor of its own, and may have its own grid.
    expands: it turns packed weights back into floats to run them.
    """

    name: str
    title: str
    how: str
    limits: Callable[[Format, CheckpointSpec], Iterator[str]] = lambda format, spec: iter(())
    joins_layers: bool = False
    joins_all_experts: bool = False
    stacks_projections: bool = False
    expands: bool = False

    @property
    def formats(self) -> list[Format]:
        return [format for format in FORMATS.values() if self.name in format.runtimes]

    def conflicts(self, format: Format, spec: CheckpointSpec) -> list[str]:
        if format not in self.formats:
            return [f"{self.title} does not read {format.name}. Use {' or '.join(f.name for f in self.formats)}."]
        return list(self.limits(format, spec))


def _limits_of_transformers(format: Format, spec: CheckpointSpec) -> Iterator[str]:
    if spec.parts > 1:
        yield f"transformers does not read {format.name} in several parts."
    if format.conflicts(spec) or (verdict := try_in_transformers(format, spec)).runs is not False:
        return
    remedy = "Use the format 'dense'" if isinstance(format, PackedFormat) else "Use another format"
    if isinstance(format, PackedFormat) and spec.has_packed_embeddings:
        remedy = "Leave the embeddings, and a head that is tied to them, in float, or use the format 'dense'"
    elif any(is_expert(layer.name) for layer in spec.layers):
        remedy = "It does best with all experts on one symmetric grid, or skipped. Or use the format 'dense'"
    yield f"{verdict.reason} {remedy}."


TRANSFORMERS = Runtime(
    "transformers",
    "transformers",
    "A small stand-in was saved like this, loaded there and compared.",
    _limits_of_transformers,
    joins_all_experts=True,
    expands=True,
)
VLLM = Runtime("vllm", "vLLM", "By the rules of its own loaders.", vllm_limits, joins_layers=True)
LLAMA_CPP = Runtime("llama.cpp", "llama.cpp", "With its tokenizer and chat template.", stacks_projections=True)
RUNTIMES = {runtime.name: runtime for runtime in (TRANSFORMERS, VLLM, LLAMA_CPP)}


@dataclass(frozen=True)
class Target:
    """What a variant is meant for: a format, a runtime, both or neither."""

    format: Format | None = None
    runtime: Runtime | None = None

    @classmethod
    def named(cls, format: str | None, runtime: str | None = None) -> "Target":
        if runtime is not None and str(runtime).lower() not in RUNTIMES:
            raise SettingError(f"There is no runtime {runtime!r}.", choices(runtime, RUNTIMES))
        if str(format).lower() in RUNTIMES:
            raise SettingError(f"{format} is a runtime, not a format.", f"Pass runtime={format!r} (--runtime).")
        reader = None if runtime is None else RUNTIMES[runtime.lower()]
        if format is None and reader and len(reader.formats) == 1:
            return cls(reader.formats[0], reader)
        return cls(None if format is None else FORMATS.find(format), reader)

    def format_for(self, spec: CheckpointSpec) -> Format:
        """For a runtime, the usual format if it runs there, or else the packed one that comes nearest."""
        if self.format or self.runtime is None:
            return self.format or default_format(spec)
        if (usual := default_format(spec)) in self.runtime.formats and not self.conflicts(usual, spec):
            return usual
        packed = [format for format in self.runtime.formats if isinstance(format, PackedFormat)]
        return min(packed or self.runtime.formats, key=lambda format: len(format.conflicts(spec)))

    def conflicts(self, format: Format, spec: CheckpointSpec) -> list[str]:
        return format.conflicts(spec) + (self.runtime.conflicts(format, spec) if self.runtime else [])

    def widths(self, format: Format) -> Sequence[int]:
        """Those of plain integers that it can take in this format."""
        return (format.vllm_bits if self.runtime is VLLM else None) or format.bits

    def choices(self, layer: Layer) -> list[Scheme]:
        """The schemes of its format that a size may give this layer."""
        assert self.format
        return [s for s in self.format.choices(layer) if not s.kind.plain or s.bits in self.widths(self.format)]


def not_checked(runtime: Runtime, format: Format, spec: CheckpointSpec) -> str:
    """Why a runtime that has no conflict may yet not read this checkpoint; or nothing."""
    verdict = try_in_transformers(format, spec) if runtime is TRANSFORMERS else None
    return verdict.reason if verdict and verdict.runs is None else ""


def readers_of(format: Format, spec: CheckpointSpec) -> Readers:
    """By the names that `runtime=` takes."""
    names = [name for name, runtime in RUNTIMES.items() if not runtime.conflicts(format, spec)]
    unknown = tuple(name for name in names if not_checked(RUNTIMES[name], format, spec))
    return Readers(("qworkbench", *(name for name in names if name not in unknown)), unknown)
