"""What a save did, and where its checkpoint runs."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from qworkbench.core.display import Shown, Table, size


class Readers(NamedTuple):
    """The runtimes that read a checkpoint, and those that may, but could not be tried here."""

    runs_in: tuple[str, ...] = ()
    not_checked: tuple[str, ...] = ()

    def rows(self) -> list[tuple[str, str]]:
        return [
            (label, ", ".join(names)) for label, names in zip(("runs in", "not checked in"), self, strict=True) if names
        ]


@dataclass(frozen=True, repr=False)
class Saved(Shown):
    """A checkpoint that was written, reloaded and checked. `usage` is Python that loads it elsewhere.

    bytes: the whole folder. weight_bytes: its weight files, which is what a recipe's `size` is a ceiling on.
    """

    path: Path
    format: str
    kind: str
    bytes: int
    usage: str
    notices: tuple[str, ...] = ()
    runs_in: tuple[str, ...] = ()
    not_checked: tuple[str, ...] = ()
    weight_bytes: int = 0

    def table(self) -> Table:
        rows = [
            ("saved", str(self.path)),
            ("format", f"{self.format} ({self.kind})"),
            (
                "size",
                size(self.bytes) + (f", of which {size(self.weight_bytes)} is weights" if self.weight_bytes else ""),
            ),
            *Readers(self.runs_in, self.not_checked).rows(),
        ]
        return Table((), rows, self.notices)
