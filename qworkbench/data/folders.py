"""Which of a folder's files to read, and which of a data set's splits."""

import os
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from qworkbench.core.errors import TextError, some
from qworkbench.core.files import CONFIG_BYTES, is_bare_name, read_json, unreadable
from qworkbench.data.readers import PLAIN, SUFFIXES, format_of

MOST_FILES = 1_000_000
_TRAIN, _TEST = ("train", "training"), ("test", "testing", "heldout", "holdout")
_VALIDATION = ("validation", "valid", "val", "dev", "eval", "evaluation")
_SPLIT = re.compile(rf"(?<![a-z])({'|'.join(_TRAIN + _TEST + _VALIDATION)})(?![a-z])")
_NUMBERING = re.compile(r"(?<=\*)[./].*|[-_]?\d.*|\.\w+$")  # and suffixes, and the files in a split's own folder
_ABOUT_THE_DATA = re.compile(r"(readme|license|dataset_infos?)\..*")


def split_in(name: object) -> str | None:
    """The split that a name such as "train_sft" or "c4-validation.00000.json" speaks of."""
    found = _SPLIT.search(str(name).lower())
    return found and found[1]


def choose_split(splits: Collection[str], for_calibration: bool, name: str) -> str:
    """Calibration never takes a test split, nor a measure a training one, unless there is no other."""
    for wanted in (_TRAIN if for_calibration else _TEST) + _VALIDATION:
        if found := [split for split in splits if split_in(split) == wanted]:
            return min(found, key=len)
    if len(splits) == 1:
        return next(iter(splits))
    raise TextError(f"{name} has the splits {some(list(splits), 12) or '(none)'}.", "Give the one to read by itself.")


def files_in(folder: Path, for_calibration: bool, notify: Callable[[str], None]) -> tuple[list[Path], str | None]:
    """In order, with the name of their split if there was a choice."""
    split = None
    if (index := folder / "dataset_dict.json").is_file():
        folder /= (split := choose_split(_listed(index, lambda saved: saved["splits"]), for_calibration, folder.name))
    if split or ((folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()):
        # Any Arrow files that `save_to_disk` did not list are caches of other data.
        names = _listed(folder / "state.json", lambda saved: [entry["filename"] for entry in saved["_data_files"]])
        return [folder / name for name in names], split

    every = _walk(folder)
    paths = [path for path in every if format_of(path.name) in SUFFIXES]
    if others := [path.name for path in every if format_of(path.name) not in SUFFIXES]:
        notify(f"These files in {folder.name} are of no kind that is read, and were left out: {some(others)}.")
    if not paths:
        raise TextError(f"{folder} has no files of text.", "Give a folder of .txt, .md, JSON, CSV or parquet files.")
    data = [path for path in paths if not _ABOUT_THE_DATA.fullmatch(path.name.lower())]
    has_records = any(format_of(path.name) not in PLAIN for path in data)
    # The names of splits differ in little else, which sets train.txt and test.txt apart from test-plan.md.
    shape = {path: _NUMBERING.sub("", _SPLIT.sub("*", path.relative_to(folder).as_posix().lower())) for path in data}
    documents = {path for path in data if has_records and format_of(path.name) in PLAIN and shape[path][-1:] != "*"}
    splits = {path: word for path in data if path not in documents and (word := split_in(path.relative_to(folder)))}
    named = sorted(set(splits.values()))
    if len(named) < 2 or not (len({*map(shape.get, splits)}) == 1 or (has_records and set(named) & set(_TRAIN))):
        return data if has_records else paths, None
    split = choose_split(named, for_calibration, folder.name)
    return [path for path in data if splits.get(path) == split or (for_calibration and path not in splits)], split


def saved_as(path: Path) -> str:
    """The name that `datasets` kept for the data in this file, such as "wikitext-2-raw-v1"."""
    if path.suffix == ".parquet":  # the hub has a folder for each
        return path.absolute().parent.name
    about = path.with_name("dataset_info.json")
    saved = read_json(about, CONFIG_BYTES) if path.suffix == ".arrow" and about.is_file() else None
    return str(saved.get("config_name")) if isinstance(saved, dict) else ""


def _listed(path: Path, pick: Callable[[dict], list[str]]) -> list[str]:
    with suppress(KeyError, TypeError):
        if all(map(is_bare_name, names := list(pick(read_json(path, CONFIG_BYTES))))):
            return names
    raise TextError(f"{path} does not list files in its own folder.", "Save the data set again.")


def _walk(folder: Path) -> list[Path]:
    found: list[Path] = []
    for parent, folders, files in os.walk(folder, onerror=unreadable):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__")))
        found += [path for name in sorted(files) if name[0] != "." and (path := Path(parent, name)).is_file()]
        if len(found) > MOST_FILES:
            raise TextError(f"{folder} has over {MOST_FILES:,} files, which is the limit.", "Give a folder inside it.")
    return found
