"""The log of a study's measurements."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from qworkbench.core.display import ORIGINAL, ByVariant, Shown, Table
from qworkbench.core.record import stored
from qworkbench.measures.common.measure import MEASURES


@stored("Measurement")
@dataclass(frozen=True, eq=False)
class Measurement:
    """One call of a measure. Its `result` can be compared with those of the same `protocol`.

    variants: the id of each model in the result, by its name. A variant that was removed has "(removed)" after it.
    calibration: the hash of the calibration, if the result describes that.
    time: in seconds since 1970, or None if a study of version 1 held it.
    stopped: whether the run was stopped, so that the result covers only what was done by then.
    checksums: of each model's weights, by id. A result is used again only while they are the same.
    """

    measure: str
    protocol: str
    variants: Mapping[str, str]
    result: Any
    calibration: str | None = None
    time: float | None = None
    stopped: bool = False
    checksums: Mapping[str, str] = field(default_factory=dict)

    def holds(self, other: "Measurement") -> bool:
        """Whether this has all that `other` has, as the sizes over ten samples have those over nine."""
        measure = MEASURES[self.measure]
        alike = (self.measure, self.protocol, self.calibration) == (other.measure, other.protocol, other.calibration)
        if not alike or self.stopped > other.stopped or not {*other.variants.values()} <= {*self.variants.values()}:
            return False
        return measure.extent(self.result) >= measure.extent(other.result) if measure.extent else measure.exact


class Results(Shown, Sequence[Measurement]):
    """It is `study.results`: every `Measurement`, oldest first. Reading it never waits for work."""

    def __init__(self) -> None:
        self._log: tuple[Measurement, ...] = ()
        self._ids = {ORIGINAL}  # of the models that the study has now
        self._calibration: str | None = None
        self._tables: dict[str, list[Any]] = {}  # so that a table is the same object until it changes
        self._lock = threading.RLock()

    def __getitem__(self, index: Any) -> Any:
        return self._log[index]

    def __iter__(self) -> Iterator[Measurement]:
        return iter(self._log)

    def __len__(self) -> int:
        return len(self._log)

    def of(self, measure: str) -> list[Measurement]:
        """The measurements of one measure, oldest first."""
        name = MEASURES.find(measure).name
        return [each for each in self._log if each.measure == name]

    def tables(self, measure: str) -> list[Any]:
        """A measure's results for today's variants and calibration, newest first.

        All the variants that were measured under one protocol are in one result, whenever each was measured.
        """
        with self._lock:
            if measure not in self._tables:
                self._tables[measure] = self._gathered(measure)
            return self._tables[measure]

    def latest(self, measure: str) -> Any:
        """The newest of `tables`, or None."""
        return next(iter(self.tables(measure)), None)

    def overview(self) -> dict[str, Any]:
        """The latest result of each measure that has one."""
        return {name: result for name in MEASURES if (result := self.latest(name))}

    def table(self) -> Table:
        rows = [
            (
                f"{datetime.fromtimestamp(each.time):%Y-%m-%d %H:%M}" if each.time else "",
                each.measure + " (stopped)" * each.stopped,
                ", ".join(each.variants),
                each.protocol,
            )
            for each in self._log
        ]
        return Table(("time", "measure", "models", "protocol"), rows)

    # For the study, which announces each change

    def add(self, new: Measurement) -> None:
        """Append a measurement. Any older one that it holds whole gives way."""
        with self._lock:
            self._log = (*(old for old in self._log if not new.holds(old)), new)
            self._tables.pop(new.measure, None)

    def drop(self, unwanted: Callable[[Measurement], bool]) -> None:
        """Delete measurements. `Study.forget` does this, and tells the widgets."""
        with self._lock:
            for each in filter(unwanted, self._log):
                self._tables.pop(each.measure, None)
            self._log = tuple(each for each in self._log if not unwanted(each))

    def follow(self, ids: set[str], calibration: str | None) -> None:
        """Be told which variants and calibration the study has now."""
        with self._lock:
            if self._ids - {ORIGINAL, *ids}:
                self._tables = {}
            if calibration != self._calibration:
                self._tables = {name: kept for name, kept in self._tables.items() if not MEASURES[name].calibrated}
            self._ids, self._calibration = {ORIGINAL, *ids}, calibration

    def rename(self, old: str, new: str) -> None:
        """Give a variant another name in every measurement."""

        def renamed(each: Measurement) -> Measurement:
            if (result := each.result.renamed(old, new)) is each.result and old not in each.variants:
                return each
            variants = {new if name == old else name: id for name, id in each.variants.items()}
            return replace(each, variants=variants, result=result)

        with self._lock:
            self._log, self._tables = tuple(map(renamed, self._log)), {}

    def _gathered(self, measure: str) -> list[Any]:
        tables: dict[object, Any] = {}
        for each in reversed(self.of(measure)):
            result = each.result
            for name, id in each.variants.items():
                result = result if id in self._ids or result is None else result.renamed(name, None)
            if not result or each.calibration not in (None, self._calibration):
                continue
            merges = isinstance(result, ByVariant) and MEASURES.find(measure).merges and not each.stopped
            key = each.protocol if merges else each
            tables[key] = tables[key].with_earlier(result) if key in tables else result
        return list(tables.values())
