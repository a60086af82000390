"""WikiText-2 (Merity et al., 2016; CC BY-SA), raw, joined as the GPTQ and AWQ papers join it."""

import io
import os
from pathlib import Path

from qworkbench.core.errors import TextError, first_line, warn
from qworkbench.core.files import expanded, is_disk_full, open_bytes
from qworkbench.data.readers import file_records
from qworkbench.models.loading.hub import hf_hub_download, is_unreachable

VARIABLE = "QWORKBENCH_WIKITEXT2"
REPOSITORY = "Salesforce/wikitext"
RAW_FILES = {"train": "wiki.train.raw", "validation": "wiki.valid.raw", "test": "wiki.test.raw"}


class WikiTextUnavailable(TextError):
    """Nothing was configured, and the hub did not answer."""


def as_row(line: str) -> str:
    """Each row keeps its own newline, and blank rows are emptied but stay. Two newlines go between rows."""
    return line if line.strip() else ""


def wikitext_rows(for_calibration: bool, folder: Path | None = None) -> tuple[str, list[str]]:
    """A split's name and rows: from the folder given, or that in the environment variable, or the hub."""
    splits = ("train", "validation") if for_calibration else ("test",)
    split, path = _in_folder(folder, splits) if folder or os.environ.get(VARIABLE) else _from_hub(splits)
    with open_bytes(path) as stream:
        records = [*file_records(stream, str(path), "text", lambda notice: warn([notice]))]
    lines = [record["text"] for record in records] if path.suffix == ".parquet" else io.StringIO("".join(records))
    return split, list(map(as_row, lines))


def _in_folder(given: Path | None, splits: tuple[str, ...]) -> tuple[str, Path]:
    folder = given or expanded(os.environ[VARIABLE])
    for split in splits:
        if (path := folder / RAW_FILES[split]).is_file():
            return split, path
    remedy = "Give a text file, or a folder that holds WikiText-2." if given else f"Correct or unset {VARIABLE}."
    raise TextError(f"{folder} has no {' or '.join(RAW_FILES[split] for split in splits)}.", remedy)


def _from_hub(splits: tuple[str, ...]) -> tuple[str, Path]:
    for split in splits:
        try:
            name = f"wikitext-2-raw-v1/{split}-00000-of-00001.parquet"
            return split, Path(hf_hub_download(REPOSITORY, name, repo_type="dataset"))
        except Exception as error:  # the hub's client passes on its HTTP library's errors as they are
            if is_disk_full(error):
                raise TextError("The disk is full, so WikiText-2 could not be fetched.", "Make room.") from error
            reason = "it cannot be reached" if is_unreachable(error) else first_line(error).split(". ")[0]
    raise WikiTextUnavailable(
        f"WikiText-2 could not be fetched from the hub ({reason}).",
        f"Connect to the network, or set {VARIABLE} to a folder with wiki.test.raw and wiki.train.raw or "
        "wiki.valid.raw, or give a text file, or use the text 'builtin'.",
    )
