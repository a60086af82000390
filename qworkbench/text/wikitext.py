"""WikiText-2 (Merity et al., 2016; CC BY-SA), raw, joined as the GPTQ and AWQ papers join it."""

import io
import os
from pathlib import Path

from qworkbench.errors import TextError, first_line
from qworkbench.files import decode, expanded, is_disk_full, read_bytes
from qworkbench.models.hub import hf_hub_download, is_unreachable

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
    if folder is not None:
        return _from_folder(folder, splits, "Give a text file, or a folder that holds WikiText-2.")
    if configured := os.environ.get(VARIABLE):
        return _from_folder(expanded(configured), splits, f"Correct or unset {VARIABLE}.")
    return _from_hub(splits)


def _from_folder(folder: Path, splits: tuple[str, ...], remedy: str) -> tuple[str, list[str]]:
    for split in splits:
        if (path := folder / RAW_FILES[split]).is_file():
            return split, list(map(as_row, io.StringIO(decode(read_bytes(path), str(path))[0])))
    raise TextError(f"{folder} has no {' or '.join(RAW_FILES[split] for split in splits)}.", remedy)


def _from_hub(splits: tuple[str, ...]) -> tuple[str, list[str]]:
    from pyarrow import ArrowException, parquet

    for split in splits:
        try:
            name = f"wikitext-2-raw-v1/{split}-00000-of-00001.parquet"
            path = hf_hub_download(REPOSITORY, name, repo_type="dataset")
        except Exception as error:  # the hub's client passes on its HTTP library's errors as they are
            if is_disk_full(error):
                raise TextError("The disk is full, so WikiText-2 could not be fetched.", "Make room.") from error
            reason = "it cannot be reached" if is_unreachable(error) else first_line(error).split(". ")[0]
            continue
        try:
            return split, list(map(as_row, parquet.read_table(path, columns=["text"])["text"].to_pylist()))
        except (ArrowException, OSError) as error:
            raise TextError(f"{path} is damaged: {first_line(error)}.", "Delete it and try again.") from error
    raise WikiTextUnavailable(
        f"WikiText-2 could not be fetched from the hub ({reason}).",
        f"Connect to the network, or set {VARIABLE} to a folder with wiki.test.raw and wiki.train.raw or "
        "wiki.valid.raw, or give a text file, or use the text 'builtin'.",
    )
