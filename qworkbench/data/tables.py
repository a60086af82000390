"""Read CSV and TSV as spreadsheets save them: with any separator, under a title, with empty rows."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, dropwhile
from typing import Any

from qworkbench.core.errors import TextError
from qworkbench.core.files import plain_key
from qworkbench.data.records import KNOWN_COLUMNS, RECORD_CHARACTERS, too_long

SEPARATORS = ",;\t|"
SAMPLE_CHARACTERS = 2**17  # the longest cell that CleverCSV takes
MOST_TITLE_ROWS = 20
_QUOTED_CELL = re.compile(r'(?<![^\t\n])"((?:[^"]++|"")*+)"(?![^\t\n])')


def table_rows(
    pieces: Iterator[str], name: str, column: str | None, notify: Callable[[str], None]
) -> Iterator[dict[str, str] | None]:
    """Each row by its columns' names, or None for an empty one."""
    lines, sample = _lines(pieces, name), ""
    while len(sample) < SAMPLE_CHARACTERS and (more := next(lines, "")):
        sample += more
    separator = _separator(sample[:SAMPLE_CHARACTERS])
    if not (
        top := {line: cells for line, cells in _rows([sample], name, delimiter=separator) if "".join(cells).strip()}
    ):
        return
    header = top[start := _header_line(top, name, column)]
    if start > min(top):
        notify(f"The header of {name} was found on line {start}, and what stands above it was left out.")
    named = {place: cell.strip() for place, cell in enumerate(header) if cell.strip()}
    if repeated := [each for each, count in Counter(named.values()).items() if count > 1 and _is_wanted(each, column)]:
        raise TextError(f"{name} has two columns named {repeated[0]!r}.", "Rename one of them.")
    is_tsv = separator == "\t" if len(header) > 1 else ".tsv" in name.lower()
    quoted = _has_quoting(sample, len(header), len(sample) < SAMPLE_CHARACTERS) if is_tsv else True
    rows = _rows(
        chain([sample], lines),
        name,
        delimiter=separator if len(header) > 1 else "\x1f",  # the cells of a lone column may hold any separator
        quotechar=None if quoted is False else '"',
        skipinitialspace=len(header) > 1 and all(cell.startswith(" ") for cell in header[1:]),
        strict=True,
    )
    for line, cells in dropwhile(lambda row: row[0] <= start, rows):
        if "".join(cells[len(header) :]).strip():
            raise TextError(
                f"Line {line} of {name} has {len(cells)} cells, and its header has {len(header)}.",
                f"Put quotes round any text that holds {separator!r}.",
            )
        if quoted is None and any(_spans_rows(cell, len(header)) for cell in cells):
            cause = f"The quote on line {line} of {name} may be part of the text, or may join several lines into one."
            raise TextError(cause, "Save the table as CSV or as JSON Lines.")
        # Tables that were joined end to end repeat their header, and one copied from Markdown ends in a fence.
        is_empty = not "".join(cells).strip() or cells in (header, ["```"])
        yield None if is_empty else {key: cells[place] if place < len(cells) else "" for place, key in named.items()}


def _separator(sample: str) -> str:
    from clevercsv.consistency import ConsistencyDetector
    from clevercsv.dialect import SimpleDialect

    dialects = [SimpleDialect(separator, '"', "") for separator in SEPARATORS]
    scores = ConsistencyDetector().compute_consistency_scores(sample, dialects)
    return str(max(dialects, key=lambda dialect: scores[dialect].Q or 0).delimiter)


def _has_quoting(tsv: str, columns: int, is_whole: bool) -> bool | None:
    """Programs often write TSV with no quoting, so that a quote is only a character. None if nothing shows which."""
    tsv += "\n" if is_whole else '"'  # a sample may end inside a cell
    if '"' in _QUOTED_CELL.sub("", tsv)[:-1]:
        return False
    needy = [cell for cell in _QUOTED_CELL.findall(tsv) if re.search('["\t\n]', cell)]
    return not all(_spans_rows(cell, columns) for cell in needy) if needy else None


def _spans_rows(cell: str, columns: int) -> bool:
    """Whether it runs from some words in one row to some words in the same column of another."""
    first, *rest = re.split("[\t\n]", cell)
    is_even = 0 < cell.count("\t") == cell.count("\n") * (columns - 1) and "\n\t" not in cell
    return is_even and all(re.search(r"\w\w", words) for words in (first, rest[-1]))


def _header_line(rows: dict[int, list[str]], name: str, column: str | None) -> int:
    found, cells = {}, list(rows.values())
    for index, (line, header) in enumerate(list(rows.items())[: MOST_TITLE_ROWS + 1]):
        names, below = [cell.strip() for cell in header if cell.strip()], cells[index + 1 :]
        # A cell such as "text" that comes again in its column is a value, and no name.
        again = {a.strip() for row in cells if row != header for a, b in zip(header, row, strict=False) if a == b}
        known = any(_is_wanted(each, column) and each not in again for each in names)
        is_first = not any(len(row) == len(header) and all(map(str.strip, row)) for row in cells[:index])
        if (known or is_first) and all(_is_name(each) or _is_wanted(each, column) for each in names):
            fits = len(header) == 1 or sum(len(row) == len(header) for row in below) > 0.75 * len(below)
            found[line] = known, fits, len(names)
    if not found:
        cause = f"{name} has no row of column names: it starts with {', '.join(cells[0])[:60]!r}."
        raise TextError(cause, "Add one as the first row, with 'text' over the text.")
    return max(found, key=found.__getitem__)


def _rows(pieces: Iterable[str], name: str, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(_lines(pieces, name), **dialect)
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
        *ended, begun = (begun + piece).split("\n")
        yield from (f"{line}\n" for line in ended)
        if len(begun) > RECORD_CHARACTERS:
            raise too_long(name)
    yield begun


def _is_name(cell: str) -> bool:
    """Not a number, a sentence, or a row that was split at the wrong separator."""
    return len(cell.split()) <= 6 and any(map(str.isalpha, cell)) and not any(mark in cell for mark in SEPARATORS)


def _is_wanted(cell: str, column: str | None) -> bool:
    return plain_key(cell) in KNOWN_COLUMNS or (column is not None and plain_key(cell) == plain_key(column))
