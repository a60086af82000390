"""What a recipe would do to a model, known before any work; and what a save did."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from qworkbench.core.display import Shown, Table, size
from qworkbench.core.errors import SettingError
from qworkbench.grids.scheme import Scheme
from qworkbench.recipe import Recipe


class Readers(NamedTuple):
    """The runtimes that read a checkpoint, and those that may, but could not be tried here."""

    runs_in: tuple[str, ...] = ()
    not_checked: tuple[str, ...] = ()

    def rows(self) -> list[tuple[str, str]]:
        return [
            (label, ", ".join(names)) for label, names in zip(("runs in", "not checked in"), self, strict=True) if names
        ]


@dataclass(frozen=True, repr=False)
class Plan(Shown):
    """`recipe` has every setting spelt out, and `layers` holds the layers to be quantized.

    With `target_bits`, `layers` only has widths that fit. The job chooses which layer gets which.

    bytes: the tensors of a checkpoint in `format`; `original_bytes` is the same for the float model.
    bits_per_weight: over the quantized layers, scales and zero points included.
    share: the fraction of the model's parameters that get quantized.
    memory: an estimate of the bytes that the job needs besides the model itself.
    streamed, activations: whether blocks are read one at a time, and where those wait: "device", "host" or "disk".
    suggestion: where there are conflicts, the nearest recipe without them, if one was found.
    """

    recipe: Recipe
    format: str
    layers: Mapping[str, Scheme]
    skipped: tuple[str, ...]
    bytes: int
    original_bytes: int
    bits_per_weight: float
    share: float
    memory: int
    streamed: bool
    activations: str
    conflicts: tuple[str, ...]
    notices: tuple[str, ...]
    suggestion: Recipe | None = None
    _readers: Callable[[], Readers] = field(default=Readers, compare=False)  # it takes a trial, so it waits until asked

    @property
    def runs_in(self) -> tuple[str, ...]:
        """All that will read the checkpoint."""
        return self._readers().runs_in

    @property
    def not_checked(self) -> tuple[str, ...]:
        """The runtimes that may read it, but whose reader is not installed here."""
        return self._readers().not_checked

    def check(self) -> None:
        """Raise one error that lists every conflict."""
        if self.conflicts:
            listed = "".join(f"\n- {conflict}" for conflict in self.conflicts)
            remedy = f"This one fits: {self.suggestion!r}" if self.suggestion else ""
            raise SettingError(f"The recipe cannot run as it is:{listed}", remedy)

    def table(self) -> Table:
        streamed = ", streamed block by block" if self.streamed else ""
        waiting = "" if self.activations == "device" else f", with activations on the {self.activations}"
        rows = [
            ("recipe", repr(self.recipe)),
            ("layers", f"{len(self.layers)} quantized, {len(self.skipped)} skipped"),
            ("parameters", f"{self.share:.0%} quantized, at {self.bits_per_weight:.2f} bits each"),
            ("size", f"{size(self.bytes)} as {self.format}, from {size(self.original_bytes)}"),
            ("working memory", f"about {size(self.memory)}{streamed}{waiting}"),
            *self._readers().rows(),
            *(("conflict", conflict) for conflict in self.conflicts),
        ]
        if self.suggestion:
            rows.append(("this fits", repr(self.suggestion)))
        return Table((), rows, self.notices)


@dataclass(frozen=True, repr=False)
class Saved(Shown):
    """A checkpoint that was written, reloaded and checked. `usage` is Python that loads it elsewhere."""

    path: Path
    format: str
    kind: str
    bytes: int
    usage: str
    notices: tuple[str, ...] = ()
    runs_in: tuple[str, ...] = ()
    not_checked: tuple[str, ...] = ()

    def table(self) -> Table:
        rows = [
            ("saved", str(self.path)),
            ("format", f"{self.format} ({self.kind})"),
            ("size", size(self.bytes)),
            *Readers(self.runs_in, self.not_checked).rows(),
        ]
        return Table((), rows, self.notices)
