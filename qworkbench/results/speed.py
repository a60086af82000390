"""How fast each model writes, and how much memory it takes meanwhile."""

import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from itertools import product
from statistics import fmean
from typing import Any

from qworkbench.core.csv_files import Records
from qworkbench.core.display import ORIGINAL, ByVariant, Plotted, Table, size
from qworkbench.core.errors import SettingError, whole_number
from qworkbench.core.record import stored

DEFAULT_PAIR = "32-128"
MOST_SEQUENCES = 2**16


@stored("Workload")
@dataclass(frozen=True)
class Workload:
    """Read `prompt_tokens`, then write exactly `new_tokens`, for each of `batch_size` sequences."""

    prompt_tokens: int
    new_tokens: int
    batch_size: int = 1
    beams: int = 1

    @property
    def pair(self) -> str:
        return f"{self.prompt_tokens}-{self.new_tokens}"

    def __str__(self) -> str:
        parts = [f"{self.prompt_tokens} in, {self.new_tokens} out"]
        parts += [f"batch of {self.batch_size}"] * (self.batch_size > 1) + [f"{self.beams} beams"] * (self.beams > 1)
        return ", ".join(parts)


def workloads(pairs: Any, batch_sizes: Any, beams: Any) -> list[Workload]:
    """Each pair at each batch size. Either may be one value, a list, or a string with commas."""
    sizes = [int(n) if isinstance(n, str) and n.isdecimal() else n for n in _listed("batch_sizes", batch_sizes)]
    return [
        Workload(
            *_pair(pair),
            whole_number("A batch size", batch, 1, MOST_SEQUENCES),
            whole_number("beams", beams, 1, MOST_SEQUENCES),
        )
        for pair, batch in product(_listed("pairs", pairs), sizes)
    ]


def _listed(name: str, value: Any) -> list[Any]:
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    parts = [part for item in items for part in (re.findall(r"[^,\s][^,]*", item) if isinstance(item, str) else [item])]
    if not parts:
        raise SettingError(f"{name} is empty.", "Give at least one.")
    return list({repr(part): part for part in (p.strip() if isinstance(p, str) else p for p in parts)}.values())


def _pair(pair: Any) -> tuple[int, int]:
    if not (found := re.fullmatch(r"(\d{1,9})\s*[-–]\s*(\d{1,9})", pair) if isinstance(pair, str) else None):
        raise SettingError(f"{pair!r} is not a pair of lengths.", "Write tokens in and tokens out, as in '32-128'.")
    read = whole_number(f"In {pair}, the input", int(found[1]), 1)
    # A rate needs a second token.
    written = whole_number(f"In {pair}, the output", int(found[2]), 2)
    return read, written


@stored("Timing")
@dataclass(frozen=True)
class Timing:
    """One model on one workload. The tuples have a figure for each trial.

    first_seconds: until the first token, so mostly reading the prompt. next_seconds: for each token after it.
    peak_bytes: the model's own tensors, and the most that running it added.
    load_seconds: None for a model that no checkpoint holds.
    """

    workload: Workload
    first_seconds: tuple[float, ...]
    next_seconds: tuple[float, ...]
    peak_bytes: int
    load_seconds: float | None
    path: str

    @property
    def first_token_ms(self) -> float:
        return 1000 * fmean(self.first_seconds)

    @property
    def decode_tokens_per_s(self) -> float:
        """Over the whole batch."""
        return self.workload.batch_size / fmean(self.next_seconds)

    @property
    def peak_memory_gb(self) -> float:
        return self.peak_bytes / 1e9

    def figures(self) -> dict[str, Any]:
        names = ("first_token_ms", "decode_tokens_per_s", "peak_memory_gb", "load_seconds", "path")
        return {**asdict(self.workload), **{name: getattr(self, name) for name in names}}

    @property
    def decode_range(self) -> tuple[float, float]:
        """The rates of the slowest trial and the fastest."""
        return self.workload.batch_size / max(self.next_seconds), self.workload.batch_size / min(self.next_seconds)


@stored("Speeds")
@dataclass(frozen=True, repr=False, eq=False)
class Speeds(ByVariant[tuple[Timing, ...]], Plotted):
    """For each model, a `Timing` for each workload. `method` says how they were taken."""

    method: str = ""
    notices: tuple[str, ...] = ()

    def speed_up(self, timing: Timing) -> float | None:
        """Its decoding rate as a multiple of the original's on the same workload."""
        alike = (own for own in self.entries.get(ORIGINAL, ()) if own.workload == timing.workload)
        return next((timing.decode_tokens_per_s / own.decode_tokens_per_s for own in alike), None)

    def table(self) -> Table:
        def rate(name: str, timing: Timing) -> str:
            ratio = None if name == ORIGINAL else self.speed_up(timing)
            return f"{timing.decode_tokens_per_s:.1f}" + (f" ({ratio:.1f}×)" if ratio else "")

        rows = [
            (
                name,
                str(timing.workload),
                f"{timing.first_token_ms:,.0f} ms",
                rate(name, timing),
                "–" if timing.load_seconds is None else f"{timing.load_seconds:.1f} s",
                size(timing.peak_bytes),
                timing.path,
            )
            for name, timings in self.items()
            for timing in timings
        ]
        header = ("model", "tokens", "first token", "tokens/s", "load", "peak memory", "path")
        return Table(header, rows, [self.method, *self.notices])

    def records(self) -> Records:
        rows = [{"model": name, **timing.figures()} for name, timings in self.items() for timing in timings]
        return [tuple(rows[0]), *(tuple(row.values()) for row in rows)]
