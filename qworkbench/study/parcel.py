"""What a push sends: the files that a save wrote, with a card for the hub, and no word of the maker's own files."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub import metadata_load

from qworkbench.core.errors import CheckpointError, some
from qworkbench.core.files import read_json
from qworkbench.data.calibration import MIXTURE
from qworkbench.data.web_corpora import C4, PILEVAL
from qworkbench.formats.common.contents import WEIGHTS, edited_files, record_in, with_hashes
from qworkbench.formats.common.hub_card import Entry, hub_card
from qworkbench.formats.common.provenance import CARD_FILE, PROVENANCE_FILE, RECIPE_FILE, Provenance
from qworkbench.formats.common.source_files import SOURCE_CARD
from qworkbench.models.loading.source import Source
from qworkbench.study.ladder import is_ladder, rungs_in

PUBLIC_TEXTS = (MIXTURE, "WikiText-2 ", "the built-in text ", *(f"{file.name} " for file in (*C4, *PILEVAL)))
OWN_TEXT = "a text of its maker's"
LICENCE_KEYS = ("license", "license_name", "license_link")


@dataclass(frozen=True)
class Parcel:
    """`files` are by their path in the repository. `folders` are those there that hold a checkpoint: "" or "name/"."""

    files: dict[str, Path | bytes]
    folders: list[str]
    notices: list[str]


def parcel_of(folder: Path, repo: str) -> Parcel:
    """Of a checkpoint, or of a ladder of them."""
    places = {rung: rung.name for rung in rungs_in(folder)} if is_ladder(folder) else {folder: ""}
    if strangers := [str(place) for place in places if record_in(place) != PROVENANCE_FILE]:
        raise CheckpointError(
            f"{some(strangers)} is no checkpoint that was saved here.", "Give a folder that a save or a ladder made."
        )
    files, entries, notices, first = dict[str, Path | bytes](), [], [], next(iter(places))
    licence = _licence(first)
    for place, name in places.items():
        entry, own, edited = _checkpoint(place, name, repo, licence)
        entries.append(entry)
        files |= {f"{name}/{file}".lstrip("/"): content for file, content in own.items()}
        notices += [
            f"Edited since the save, and sent as they are: {some([f'{place / e}' for e in edited], 12)}."
        ] * bool(edited)
    if len(originals := {str(entry.provenance.original) for entry in entries}) > 1:
        raise CheckpointError(f"{folder} holds checkpoints of {some(sorted(originals))}.", "Push them one at a time.")
    if first != folder:
        files[CARD_FILE] = hub_card(repo, sorted(entries, key=lambda entry: -entry.weight_bytes), licence).encode()
        terms = [name for name in files if name.upper().startswith(f"{first.name}/LICEN".upper())]
        files |= {name.partition("/")[2]: files[name] for name in terms}  # the card's link may lead there
    if not licence:
        notices.append("The source names no licence, so the card has none. Check that you may share the model.")
    if "/" not in str(entries[0].provenance.original):
        notices.append("The original did not come from the hub by its id, so the card has no base_model.")
    return Parcel(dict(sorted(files.items())), [f"{name}/".lstrip("/") for name in places.values()], notices)


def _checkpoint(
    folder: Path, name: str, repo: str, licence: dict[str, Any]
) -> tuple[Entry, dict[str, Path | bytes], list[str]]:
    """Also its files, and the names of those that were edited."""
    provenance, record = Provenance.read(Source.at(folder)), read_json(folder / PROVENANCE_FILE)
    paths = {file: folder / file for file in record["files"]}
    if lost := [
        f for f, path in paths.items() if not (path.is_file() and path.resolve().is_relative_to(folder.resolve()))
    ]:
        raise CheckpointError(f"{folder} lacks {some(lost)}, or only links to it.", "Save the checkpoint again.")
    edited = [file for file in edited_files(folder) if file != PROVENANCE_FILE]
    if changed := [file for file in edited if file.endswith(WEIGHTS)]:
        raise CheckpointError(f"In {folder}, {some(changed)} has changed since it was saved.", "Save it again.")

    provenance, written = _without_own_names(provenance), {}
    weight_bytes = sum(path.stat().st_size for file, path in paths.items() if file.endswith(WEIGHTS))
    card = (folder / CARD_FILE).read_text(encoding="utf-8", errors="replace")
    entry = Entry(name, str(record.get("format")), str(record.get("kind")), weight_bytes, provenance, card)
    if CARD_FILE not in edited:
        written[CARD_FILE] = hub_card(repo, [entry], licence).encode()
    if provenance.recipe and RECIPE_FILE not in edited:
        written[RECIPE_FILE] = (json.dumps(provenance.recipe.to_dict(), indent=2) + "\n").encode()
    record |= {"calibration": provenance.calibration, "quality": provenance.quality, "notices": []}
    return entry, {**paths, **written, PROVENANCE_FILE: with_hashes(record, written)}, edited


def _without_own_names(made: Provenance) -> Provenance:
    """Notices quote the names of files, so they stay behind. So do own texts' names, and the paths in a recipe."""
    used, quality, recipe = made.calibration, made.quality, made.recipe
    if used and not f"{used['text']} ".startswith(PUBLIC_TEXTS):
        used = {**used, "text": OWN_TEXT}
    if quality:
        text, mark, rest = quality["protocol"].rpartition(" (hash ")
        text = text if f"{text} ".startswith(PUBLIC_TEXTS) else OWN_TEXT
        quality = {**quality, "protocol": text + mark + rest, "caveats": ()}
    if recipe and (paths := [path for method in recipe.stack for path in method.files]):
        settings = {key: Path(value).name if value in paths else value for key, value in recipe.method_settings.items()}
        recipe = replace(recipe, method_settings=settings)
    return replace(made, calibration=used, quality=quality, recipe=recipe, notices=())


def _licence(folder: Path) -> dict[str, Any]:
    """As the source's own card has it."""
    try:
        front = metadata_load(folder / SOURCE_CARD) or {}
    except Exception:  # there is none, or its YAML is broken
        return {}
    return {key: front[key] for key in LICENCE_KEYS if isinstance(front.get(key), str | list)}
