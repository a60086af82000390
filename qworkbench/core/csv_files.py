"""Write rows as a CSV file in which text stays text, even in a spreadsheet."""

import csv
import io
import re
from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from qworkbench.core.files import write_text

Records = Sequence[Sequence[str | float | None]]  # the first row names the columns

# What a spreadsheet would run as a formula, or turn into a number, a date or a truth value, quotes or not.
_MISREAD = re.compile(
    r"\s*[=+\-@＝＋－＠].*|['\t\r].*|\s*[$€£(]?[.,]?\d[\d\s.,:/%)eE+\-]*|\s*(true|false)\s*"  # noqa: RUF001
    r"|\s*(\d+[ /-]?)?(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*((?<=[a-z])[ /-]?\d[\d ,/-]*)\s*"
    r"|\s*\d+[ /-]?(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\s*",
    re.DOTALL | re.IGNORECASE,
)


def write_csv(records: Records, path: str | PathLike[str], overwrite: bool) -> Path:
    """Text is quoted, and gets an apostrophe before it if it would be misread. The BOM tells Excel that it is UTF-8."""
    text = io.StringIO()
    rows = (
        [f"'{cell}" if isinstance(cell, str) and _MISREAD.fullmatch(cell) else cell for cell in row] for row in records
    )
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
    return write_text(path, "\ufeff" + text.getvalue(), overwrite)
