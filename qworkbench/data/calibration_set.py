"""The tokens that a method learns from."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from qworkbench.core.display import Shown, Table
from qworkbench.core.record import stored


@stored("Calibration")
@dataclass(frozen=True, repr=False)
class Calibration(Shown):
    """Windows of token ids, not always of one length, and some perhaps with images. `hash` is a SHA-256 of them.

    asked: the `text`, `samples` and `seq_len` that `Study.calibrate` was given, if the text has a name or a path.
    """

    text: str
    windows: tuple[Sequence[int], ...]
    hash: str
    notices: tuple[str, ...] = ()
    asked: tuple[str, int, int | None] | None = field(default=None, compare=False)

    @property
    def tokens(self) -> int:
        """How many there are, in all the windows."""
        return sum(map(len, self.windows))

    def table(self) -> Table:
        rows = [
            ("text", self.text),
            ("tokens", f"{self.tokens:,} in {len(self.windows)} samples"),
            ("hash", self.hash[:12]),
        ]
        return Table((), rows, self.notices)
