"""Read CSV and TSV as spreadsheets save them: with any separator, under a title, with empty rows."""

import csv
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

from qworkbench.errors import TextError
from qworkbench.files import plain_key
from qworkbench.text.records import KNOWN_COLUMNS, RECORD_CHARACTERS, too_long

# A table of one column shows no separator, so whichever it was saved with, its cells may hold the others unquoted.
NO_SEPARATOR = "\x1f"
SEPARATORS = ",;\t|"
SAMPLE_LINES = 500
MOST_TITLE_ROWS = 20


@dataclass(frozen=True)
class Dialect:
    separator: str
    quoted: bool = True
    spaced: bool = False


def table_rows(
    pieces: Iterable[str], name: str, column: str | None, notify: Callable[[str], None]
) -> Iterator[dict[str, str] | None]:
    """Each row by its columns' names, or None for an empty one."""
    lines = _lines(pieces, name)
    sample = list(islice(lines, SAMPLE_LINES))
    if not "".join(sample).strip():
        return
    dialect, above = _find_header(sample, name, column)
    rows = _rows(chain(sample, lines), dialect, name)
    *titles, (line, header) = islice(((line, cells) for line, cells in rows if _filled(cells)), above + 1)
    if titles:
        notify(f"The header of {name} was found on line {line}, and what stands above it was left out.")
    named = {place: cell.strip() for place, cell in enumerate(header) if cell.strip()}
    names = list(named.values())
    if repeated := [each for each in names if names.count(each) > 1 and _is_wanted(each, column)]:
        raise TextError(f"{name} has two columns named {repeated[0]!r}.", "Rename one of them.")
    for line, cells in rows:
        if _filled(cells[len(header) :]):
            raise TextError(
                f"Line {line} of {name} has {len(cells)} cells, and its header has {len(header)}.",
                f"Put quotes round any text that holds {dialect.separator!r}.",
            )
        # Tables that were joined end to end repeat their header, and one copied from Markdown ends in a fence.
        is_empty = not _filled(cells) or cells in (header, ["```"])
        yield None if is_empty else {key: cells[place] if place < len(cells) else "" for place, key in named.items()}


def _find_header(sample: list[str], name: str, column: str | None) -> tuple[Dialect, int]:
    """The dialect, and how many rows with something in them stand above the header."""
    found = []
    for separator in SEPARATORS + NO_SEPARATOR:
        dialect = Dialect(separator)
        rows, sound = _sample_rows(sample, dialect)
        # Programs often write TSV with no quoting at all, so that a quote is only a character.
        if not sound and (separator == "\t" or (separator == NO_SEPARATOR and ".tsv" in name.lower())):
            dialect = Dialect(separator, quoted=False)
            rows, _ = _sample_rows(sample, dialect)
        for index, header in enumerate(rows[: MOST_TITLE_ROWS + 1]):
            names, below = _filled(header), rows[index + 1 :]
            if len(header) == 1 and separator != NO_SEPARATOR:
                continue
            if not all(_is_name(each) or _is_wanted(each, column) for each in names):
                continue
            # A cell such as "text" that comes again in its column is a value, and no name.
            again = {a.strip() for row in rows if row != header for a, b in zip(header, row, strict=False) if a == b}
            known = any(_is_wanted(each, column) and each not in again for each in names)
            if not known and any(len(_filled(row)) == len(header) for row in rows[:index]):
                continue
            fits = sum(len(row) == len(header) for row in below) > 0.75 * len(below)
            spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
            found.append(((known, fits, len(names), -index), replace(dialect, spaced=spaced), index))
    if not found:
        start = next(line for line in sample if line.strip()).strip()[:60]
        raise TextError(
            f"{name} has no row of column names: it starts with {start!r}.", "Add one, with 'text' over the text."
        )
    return max(found, key=lambda candidate: candidate[0])[1:]


def _sample_rows(sample: list[str], dialect: Dialect) -> tuple[list[list[str]], bool]:
    """The rows up to any bad quote, and whether there was none. The sample itself may end inside a quoted cell."""
    rows, lines = [], iter(sample)
    try:
        for _, cells in _rows(lines, dialect, ""):
            rows += [cells] if _filled(cells) else []
    except TextError:
        return rows, len(sample) == SAMPLE_LINES and next(lines, None) is None
    return rows, True


def _rows(lines: Iterable[str], dialect: Dialect, name: str) -> Iterator[tuple[int, list[str]]]:
    quoting: Any = csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE
    reader = csv.reader(
        lines, delimiter=dialect.separator, quoting=quoting, skipinitialspace=dialect.spaced, strict=True
    )
    while True:
        line = reader.line_num + 1
        usual = csv.field_size_limit(RECORD_CHARACTERS)  # a setting of the whole process, so it is put back at once
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise TextError(
                f"On line {line} of {name}, a quoted cell is not closed, or has more after its closing quote.",
                'Write a quote inside a cell as "". If the file was cut short, fetch it again.',
            ) from error
        finally:
            csv.field_size_limit(usual)
        if cells is None:
            return
        yield line, cells


def _lines(pieces: Iterable[str], name: str) -> Iterator[str]:
    begun = ""
    for piece in pieces:
        *ended, rest = piece.split("\n")
        for line in ended:
            yield f"{begun}{line}\n"
            begun = ""
        begun += rest
        if len(begun) > RECORD_CHARACTERS:
            raise too_long(name)
    if begun:
        yield begun


def _filled(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip()]


def _is_name(cell: str) -> bool:
    """Not a number, a sentence, or a row that was split at the wrong separator."""
    return len(cell.split()) <= 6 and any(map(str.isalpha, cell)) and not any(mark in cell for mark in SEPARATORS)


def _is_wanted(cell: str, column: str | None) -> bool:
    return plain_key(cell) in KNOWN_COLUMNS or (column is not None and plain_key(cell) == plain_key(column))
