"""The result of a measure that needs no class of its own: a few named numbers for each model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from qworkbench.core.csv_files import Records
from qworkbench.core.display import ByVariant, Plotted, Table
from qworkbench.core.record import stored
from qworkbench.measures.plots.marks import named_bars, spans
from qworkbench.measures.plots.theme import Figure, Sheet, colour, label


@stored("Figures")
@dataclass(frozen=True, repr=False, eq=False)
class Figures(Plotted, ByVariant[Mapping[str, float]]):
    """For each model, its numbers by their names. Every model has the same names."""

    @classmethod
    def of(cls, numbers: Mapping[str, Mapping[str, float]], colours: Mapping[str, int]) -> Self:
        """From {model's name: {figure's name: number}}."""
        entries = {name: {key: float(value) for key, value in own.items()} for name, own in numbers.items()}
        return cls(entries, {name: colours.get(name, 0) for name in entries})

    @property
    def columns(self) -> list[str]:
        """The figures' names."""
        return [*next(iter(self.values()), ())]

    def table(self) -> Table:
        return Table(
            ("model", *self.columns), [(n, *(f"{own[c]:.4g}" for c in self.columns)) for n, own in self.items()]
        )

    def records(self) -> Records:
        rows: Records = [(name, *(own[c] for c in self.columns)) for name, own in self.items()]
        return [("model", *self.columns), *rows]

    def figure(self) -> Figure:
        sheet, hues = Sheet([34 * len(self) + 8]), [colour(self.colours[name]) for name in self]
        for column, span in zip(self.columns, spans(len(self.columns), gap=0.06), strict=True):
            values = {name: own[column] for name, own in self.items()}
            named_bars(sheet, f"<b>{label(column)}</b>", values, hues, ".4g", span=span, named=span[0] == 0)
        return sheet.figure(showlegend=False, bottom=10)
