"""The prompts and outputs that a model is timed on. The command line reads this without importing torch."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from typing import Any

from qworkbench.core.errors import SettingError, whole_number

DEFAULT_PAIR = "32-128"
MOST_SEQUENCES = 2**16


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
