"""A ladder: one model saved at several sizes. Each has its own folder, and one table and plot set them side by side."""

import json
import re
from collections.abc import Collection, Sequence
from importlib.util import find_spec
from pathlib import Path

from qworkbench.core.display import Table
from qworkbench.core.errors import CheckpointError, QWorkbenchError, warn
from qworkbench.core.files import read_json, write_text
from qworkbench.formats.common.folder import check_destination
from qworkbench.formats.common.provenance import PROVENANCE_FILE, Provenance, library_versions
from qworkbench.formats.common.save import weight_bytes
from qworkbench.measures.budget import Frontier, Point
from qworkbench.models.loading.source import Source
from qworkbench.study.report import report_page

TABLE_FILE, PAGE_FILE = "ladder.csv", "ladder.html"
UNFINISHED_FILE = ".unfinished.json"
TABLE_START = '\ufeff"model","bytes","kl",'.encode()


def rung_name(model: str, label: object) -> str:
    """As files on the hub are named: "SmolLM2-135M-Instruct-Q4_K_M"."""
    return re.sub(r"[^\w.+-]+", "-", f"{model.partition('@')[0].rpartition('/')[2]}-{label}").strip(".-")


def check_ladder(
    folder: Path, names: Sequence[str], source: Path | None, overwrite: bool, made: Collection[str] = ()
) -> None:
    """Refuse, before any work, whatever would stop a save or lose the user's files. Those that are `made` may exist."""
    if twice := [name for name in names if [other.casefold() for other in names].count(name.casefold()) > 1]:
        raise CheckpointError(f"Two of them would be saved as {twice[0]}.", "Give each once, under a name of its own.")
    if (folder / PROVENANCE_FILE).exists():
        raise CheckpointError(f"{folder} is a checkpoint, so it cannot hold others.", "Choose another folder.")
    if not has_overview(folder) and (taken := [name for name in (TABLE_FILE, PAGE_FILE) if (folder / name).exists()]):
        raise CheckpointError(f"{folder / taken[0]} exists, and belongs to no ladder.", "Choose another folder.")
    for name in names:
        check_destination(folder / name, source, overwrite or name in made)


def has_overview(folder: Path) -> bool:
    """Whether the table there is one of ours."""
    return (folder / TABLE_FILE).is_file() and (folder / TABLE_FILE).read_bytes().startswith(TABLE_START)


def is_ladder(folder: Path) -> bool:
    return not (folder / PROVENANCE_FILE).exists() and bool(rungs_in(folder))


def rungs_in(folder: Path) -> list[Path]:
    return sorted(record.parent for record in folder.glob(f"[!.]*/{PROVENANCE_FILE}"))


class Unfinished:
    """The sizes that a command had saved when it was stopped, and what each was `made` from, so that it can go on."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / UNFINISHED_FILE
        noted = read_json(self._path) if self._path.is_file() else {}
        self.made: dict[str, str] = {rung.name: noted[rung.name] for rung in rungs_in(folder) if rung.name in noted}

    def note(self, name: str, origin: str) -> None:
        self.made[name] = origin
        write_text(self._path, json.dumps(self.made), overwrite=True)

    def finish(self) -> None:
        self._path.unlink(missing_ok=True)


def write_overview(newest: Path) -> Frontier:
    """The table and the plot, of every checkpoint beside `newest` that was made and scored as it was."""
    made = {path: _provenance(path) for path in rungs_in(newest.parent)}
    original, quality = made[newest].original, made[newest].quality or {}
    alike = {
        path: (each, each.quality)
        for path, each in sorted(made.items(), key=lambda pair: -weight_bytes(pair[0]))
        if each.original == original and each.quality and each.quality["protocol"] == quality.get("protocol")
    }
    points = {path.name: Point(weight_bytes(path), q["kl"], q["kl_stderr"]) for path, (_, q) in alike.items()}
    left_out = [
        f"{path.name} is not listed: it has no score on this model and text." for path in made if path not in alike
    ]
    colours = {name: place for place, name in enumerate(points, 1)}
    ladder = Frontier(points, colours, quality.get("protocol", "Nothing was scored"), tuple(left_out))
    if points:
        ladder.to_csv(newest.with_name(TABLE_FILE), overwrite=True)
    if points and find_spec("plotly"):
        recipes = {
            path.name: json.dumps(each.recipe.to_dict(), indent=2) for path, (each, _) in alike.items() if each.recipe
        }
        page = report_page(str(original), [], {"frontier": [ladder]}, recipes, Table((), [*library_versions().items()]))
        write_text(newest.with_name(PAGE_FILE), page, overwrite=True)
    elif points:
        warn([f"plotly is not installed, so there is no {PAGE_FILE}."])
    return ladder


def _provenance(folder: Path) -> Provenance:
    """A damaged neighbour is no reason to stop the ladder."""
    try:
        return Provenance.read(Source.at(folder))
    except QWorkbenchError:
        return Provenance()
