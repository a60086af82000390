"""How a budget of bits is spent, and what each variant gives for its bytes."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from qworkbench.core.csv_files import Records
from qworkbench.core.display import ByVariant, Plotted, Table, size
from qworkbench.core.record import stored
from qworkbench.recipe import Recipe
from qworkbench.results.perplexity import Protocol


@stored("Allocation")
@dataclass(frozen=True, repr=False, eq=False)
class Allocation(Plotted):
    """`recipe` has no budget any more: it gives each layer its width in `widths`.

    harm: each layer's estimated KL at its width, if it alone were quantized. pinned: those that overrides fixed.
    """

    recipe: Recipe
    target_bits: float
    bits_per_weight: float
    bytes: int
    blocks: tuple[Mapping[str, str], ...]
    widths: Mapping[str, int]
    harm: Mapping[str, float]
    pinned: tuple[str, ...]
    notices: tuple[str, ...] = ()

    def table(self) -> Table:
        rows = [(str(bits), str(count)) for bits, count in sorted(Counter(self.widths.values()).items())]
        note = f"{self.bits_per_weight:.3f} bits per weight of the {self.target_bits:g} allowed: {size(self.bytes)}."
        return Table(("bits", "layers"), rows, [note, *self.notices])

    def records(self) -> Records:
        rows = [(name, bits, self.harm[name], int(name in self.pinned)) for name, bits in self.widths.items()]
        return [("layer", "bits", "estimated_kl", "pinned"), *rows]


@stored("Point")
@dataclass(frozen=True)
class Point:
    """`bytes` is the whole model's tensors, scales and embeddings included."""

    bytes: int
    kl: float
    kl_stderr: float | None


@stored("Frontier")
@dataclass(frozen=True, repr=False, eq=False)
class Frontier(Plotted, ByVariant[Point]):
    """A `Point` for "original" and for each variant."""

    protocol: Protocol
    notices: tuple[str, ...] = ()

    @property
    def best(self) -> tuple[str, ...]:
        """The models that no other beats on both size and KL, smallest first."""
        names: list[str] = []
        for name in sorted(self, key=lambda name: (self[name].bytes, self[name].kl)):
            if not names or self[name].kl < self[names[-1]].kl:
                names.append(name)
        return tuple(names)

    def table(self) -> Table:
        best = self.best
        rows = [(n, size(p.bytes), f"{p.kl:.4f}", "yes" if n in best else "") for n, p in self.items()]
        return Table(("model", "size", "KL", "on the frontier"), rows, [f"{self.protocol}.", *self.notices])

    def records(self) -> Records:
        rows = [(name, p.bytes, p.kl, p.kl_stderr, int(name in self.best)) for name, p in self.items()]
        return [("model", "bytes", "kl", "kl_stderr", "on_frontier"), *rows]
