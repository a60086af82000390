"""What every view of a study is looking at."""

from dataclasses import dataclass

from qworkbench.core.record import stored


@stored("Selection")
@dataclass(frozen=True)
class Selection:
    """A variant's name, a layer's full name, and a token's place in the last text that `Study.tokens` was given."""

    variant: str | None = None
    layer: str | None = None
    token: int | None = None
