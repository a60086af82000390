"""What a recipe would do to a model, known before any work."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from qworkbench.core.display import Shown, Table, size
from qworkbench.core.errors import SettingError
from qworkbench.formats.common.saved import Readers
from qworkbench.grids.common.scheme import Scheme
from qworkbench.planning.ceiling import Ceiling
from qworkbench.recipe import Recipe


@dataclass(frozen=True, repr=False)
class Plan(Shown):
    """`recipe` has every setting spelt out, and `layers` holds the layers to be quantized.

    With a size or `target_bits`, `layers` only has grids that fit. The job chooses which layer gets which.

    bytes: the tensors of a checkpoint in `format`; `original_bytes` is the same for the float model.
    bits_per_weight: over the quantized layers, scales and zero points included.
    share: the fraction of the model's parameters that get quantized.
    memory: an estimate of the bytes that the job needs besides the model itself.
    streamed, activations: whether blocks are read one at a time, and where those wait: "device", "host" or "disk".
    ceiling: for a size, the bytes that the weight files may take. file_bytes: what they will take, headers included.
    blocks_stay: the variant fits on the device as an ordinary model, though the original does not.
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
    ceiling: Ceiling | None = None
    file_bytes: int | None = None
    suggestion: Recipe | None = None
    blocks_stay: bool = False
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
            ("recipe", self.recipe.brief()),
            ("layers", f"{len(self.layers)} quantized, {len(self.skipped)} skipped"),
            ("parameters", f"{self.share:.0%} quantized, at {self.bits_per_weight:.2f} bits each"),
            ("size", f"{size(self.file_bytes or self.bytes)} as {self.format}, from {size(self.original_bytes)}"),
            *([("ceiling", str(self.ceiling))] if self.ceiling else []),
            ("working memory", f"about {size(self.memory)}{streamed}{waiting}"),
            *self._readers().rows(),
            *(("conflict", conflict) for conflict in self.conflicts),
        ]
        if self.suggestion:
            rows.append(("this fits", repr(self.suggestion)))
        return Table((), rows, self.notices)
