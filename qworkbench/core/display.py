"""What all results share: a table for terminals and notebooks, and a way to a plot."""

import html
import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self, TypeVar

from qworkbench.core.csv_files import Records, write_csv
from qworkbench.core.errors import MissingError, SettingError, choices

ORIGINAL = "original"

Entry = TypeVar("Entry")


def size(n_bytes: float) -> str:
    """Bytes in decimal units, as disks and model hubs count them."""
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if n_bytes >= scale:
            return f"{n_bytes / scale:.1f} {unit}"
    return f"{n_bytes:.0f} bytes"


def listed(items: Sequence[str], word: str = "and") -> str:
    """As in "a, b and c"."""
    return f"{', '.join(items[:-1])} {word} {items[-1]}" if len(items) > 1 else "".join(items)


@dataclass(frozen=True)
class Table:
    """Cells that are already formatted. An empty header makes it a list of facts."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()

    def text(self) -> str:
        rows = [self.header, *self.rows] if self.header else self.rows
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, *self.notes])

    def html(self) -> str:
        def line(tag: str, cells: Sequence[str]) -> str:
            inner = "".join(f'<{tag} style="text-align:left">{html.escape(cell)}</{tag}>' for cell in cells)
            return f"<tr>{inner}</tr>"

        head = f"<thead>{line('th', self.header)}</thead>" if self.header else ""
        body = "".join(line("td", row) for row in self.rows)
        notes = "".join(f"<p><small>{html.escape(note)}</small></p>" for note in self.notes)
        return f"<table>{head}<tbody>{body}</tbody></table>{notes}"


class Shown:
    """Prints as its table. Dataclasses that inherit this pass `repr=False`."""

    def table(self) -> Table:
        """What it prints as."""
        raise NotImplementedError

    @property
    def about(self) -> tuple[str, ...]:
        """The names of the models that it describes."""
        return ()

    def renamed(self, old: str, new: str | None) -> Self | None:
        """This result after a variant has got a new name, or has been removed if that is None."""
        return self

    def to_csv(self, path: str | PathLike[str], *, overwrite: bool = False) -> Path:
        """A measure writes all its figures, unrounded. Anything else writes its table."""
        return write_csv(self.records(), path, overwrite)

    def records(self) -> Records:
        """The rows of `to_csv`. The first names the columns."""
        table = self.table()
        return [table.header or ("name", "value"), *table.rows]

    def __repr__(self) -> str:
        return self.table().text()

    def to_html(self) -> str:
        """What a notebook and the report show."""
        return self.table().html()

    def _repr_html_(self) -> str:
        return self.to_html()


class Plotted(Shown):
    """A result that also has a figure. Its options are the keywords of `figure`."""

    def figure(self) -> Any:
        """Draw this result. `plot` checks the options, and then calls this."""
        raise NotImplementedError

    def plot(self, **options: Any) -> Any:
        """A plotly figure of this result."""
        known = inspect.signature(self.figure).parameters
        for option in options.keys() - known:
            remedy = choices(option, known) if known else "It takes none."
            raise SettingError(f"The plot of {type(self).__name__} has no option {option!r}.", remedy)
        return self.figure(**options)


@dataclass(frozen=True, repr=False, eq=False)
class OfVariant(Plotted):
    """A result that is about one variant. `colour` is that one's place in the palette."""

    variant: str
    colour: int

    @property
    def about(self) -> tuple[str, ...]:
        return (self.variant,)

    def renamed(self, old: str, new: str | None) -> Self | None:
        return self if old != self.variant else None if new is None else replace(self, variant=new)


@dataclass(frozen=True, repr=False, eq=False)
class ByVariant(Shown, Mapping[str, Entry]):
    """One entry for each model, by name. `colours` holds each one's place in the palette."""

    entries: Mapping[str, Entry]
    colours: Mapping[str, int]

    def __getitem__(self, name: str) -> Entry:
        if name not in self.entries:
            raise MissingError(f"Nothing was measured for {name!r}.", choices(name, self.entries))
        return self.entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    @property
    def about(self) -> tuple[str, ...]:
        return tuple(self.entries)

    def with_entries(self, entries: Mapping[str, Entry], colours: Mapping[str, int]) -> Self:
        """This result with other entries."""
        return replace(self, entries=entries, colours={name: colours[name] for name in entries})

    def with_earlier(self, earlier: Self) -> Self:
        """This result with the models that only an earlier one has, and with its notices then."""
        if earlier.keys() <= self.keys():
            return self
        merged = self.with_entries({**earlier.entries, **self.entries}, {**earlier.colours, **self.colours})
        notices = tuple(dict.fromkeys(each for one in (self, earlier) for each in getattr(one, "notices", ())))
        return replace(merged, notices=notices) if notices else merged  # type: ignore[call-arg]  # it has that field

    def renamed(self, old: str, new: str | None) -> Self:
        """This result with one model under a new name, or without it if that is None."""

        def moved(values: Mapping[str, Any]) -> dict[str, Any]:
            named = ((new if name == old else name, value) for name, value in values.items())
            return {name: value for name, value in named if name is not None}

        if old not in self.colours and old not in self.entries:
            return self
        return replace(self, entries=moved(self.entries), colours=moved(self.colours))
