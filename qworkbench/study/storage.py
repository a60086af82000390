"""Save a study, open it again, and write it up.

A saved study is a folder of parts, which `parts` writes. A variant's has only what sets it apart from the original.
"""

import json
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from qworkbench.core.display import Table
from qworkbench.core.errors import CheckpointError, TextError, first_line, whole_number
from qworkbench.core.files import expanded, is_bare_name, read_json, write_text
from qworkbench.core.progress import OnProgress, Progress, reporting
from qworkbench.formats.common.contents import STUDY_FILE
from qworkbench.formats.common.delta import rebuild_variant
from qworkbench.formats.common.folder import check_destination, staged
from qworkbench.formats.common.provenance import library_versions
from qworkbench.hardware.devices import explaining_memory_errors
from qworkbench.measures.common.measure import MEASURES
from qworkbench.models.fingerprint import Fingerprint
from qworkbench.models.loading.source import Source, loaders_of
from qworkbench.study.autosave import Autosave
from qworkbench.study.parts import STUDY_VERSION, StudyWriter, read_part
from qworkbench.study.recent import RecentStudy, recent_studies
from qworkbench.study.report import report_page
from qworkbench.study.results import Measurement
from qworkbench.study.state import StudyState
from qworkbench.study.variant import Variant, new_id


class StorageMethods(StudyState):
    """The part of `Study` that writes and reads files."""

    def save(self, folder: str | PathLike[str], *, overwrite: bool = False, progress: OnProgress | None = None) -> Path:
        """Keep the variants, calibration, results and votes. The original is named, or copied if no files hold it."""
        with self.lock, reporting(progress) as report:
            destination = check_destination(Path(folder), self.original.folder, overwrite, STUDY_FILE)
            with staged(destination, STUDY_FILE, overwrite=overwrite) as stage:
                StudyWriter(stage).write(self, report)
            self._changed = False
        return destination

    def autosave(self, *, now: bool = True) -> Autosave:
        """From now on, save each change into a folder that `recent` lists, and keep jobs' blocks there to resume from.

        A workbench does this for its study. Without `now`, what the study holds already waits for the next change.
        """
        autosave = self._autosave = self._autosave or Autosave(self)
        if now and self._changed:
            with self.lock:
                autosave.write()
        return autosave

    @property
    def unsaved(self) -> bool:
        """Whether it holds work that neither `save` nor `autosave` has put on disk."""
        return self._changed and not (self._autosave and self._autosave.is_whole)

    @staticmethod
    def recent() -> list[RecentStudy]:
        """The studies that were saved as they went, newest first."""
        return recent_studies()

    @classmethod
    def open(
        cls,
        folder: str | PathLike[str],
        *,
        model: str | PathLike[str] | PreTrainedModel | None = None,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        trust_remote_code: bool = False,
        stream: bool | None = None,
        base: str | PathLike[str] | None = None,
        progress: OnProgress | None = None,
    ) -> Self:
        """A study as it was saved. If the original has moved, `model` says where it is, or `base` an adapter's base."""
        path = expanded(folder).resolve()
        if not (path / STUDY_FILE).is_file():
            raise CheckpointError(f"{folder} has no {STUDY_FILE}.", "Give a folder that study.save() wrote.")
        with _reading(path):
            manifest = read_json(path / STUDY_FILE)
            if (version := whole_number("Its version", manifest["version"], 1)) > STUDY_VERSION:
                raise CheckpointError(
                    f"{folder} is a study of version {version}, and this release reads up to {STUDY_VERSION}.",
                    "Upgrade qworkbench.",
                )
            name, location, asked = (manifest["original"][key] for key in ("name", "location", "dtype"))
            known_base = manifest["original"].get("base")
            fingerprint = Fingerprint(**manifest["original"]["fingerprint"])
            members = [_Member.listed(index, each, version) for index, each in enumerate(manifest["variants"])]
            if unknown := [each for each in manifest.get("measures", ()) if each not in MEASURES]:
                raise CheckpointError(
                    f"{folder} has results of the measure {unknown[0]!r}, which is not defined here.",
                    "Import the file that defines it, or install its package, before opening the study.",
                )
            if model is None and location and Path(location).is_absolute() and not Path(location).exists():
                raise CheckpointError(f"The original was in {location}, which is gone.", "Say where it is with model=.")
        where = (location or path / "original") if model is None else model
        tokenizer: str | PathLike[str] | PreTrainedTokenizerBase = path / ("tokenizer" if location else "original")
        placing: dict[str, Any] = {"device": device, "dtype": dtype or asked, "stream": stream}
        opened: Callable[[Any], Self] = partial(
            cls, tokenizer=tokenizer, trust_remote_code=trust_remote_code, progress=progress, **placing
        )
        if (base := base or known_base) and isinstance(where, str | PathLike):
            where = replace(Source.at(where, trust_remote_code), base=fspath(base))
        study = opened(where)
        difference = fingerprint.difference(study._as_loaded or Fingerprint.of(study.model))
        if difference and isinstance(where, str | PathLike) and len(loaders_of(study.model.config)) > 1:
            del study  # the study may be of the language model alone, without the vision tower
            study = opened(replace(Source.at(where, trust_remote_code), text_only=True))
            difference = difference if fingerprint.difference(study._as_loaded or Fingerprint.of(study.model)) else None
        if difference:
            raise CheckpointError(
                f"{study.summary.name} is not this study's original, {name}: it differs in {difference}.",
                "Give that model with model=, and no other dtype.",
            )
        if model is None and location is None:  # the copy belongs to this folder, and the next save makes its own
            study.original = replace(study.original, name=name, folder=None, location=None)
            study._summary = replace(study._summary, name=name)
        with _reading(path), explaining_memory_errors("Open it on another device."), reporting(progress) as report:
            study._restore(path, manifest, members, report)
        return study

    def report(self, path: str | PathLike[str], *, overwrite: bool = False) -> Path:
        """One HTML file with every table of results, the recipes and the versions. It needs no network."""
        with self.lock:
            overview = [each.table() for each in (self, self._summary, self._calibration) if each]
            recipes = {n: json.dumps(v.recipe.to_dict(), indent=2) for n, v in self._variants.items() if v.recipe}
            versions = {**library_versions(), "Python": platform.python_version(), "written on": str(date.today())}
            page = report_page(
                self._summary.name,
                overview,
                {name: self.results.tables(name) for name in MEASURES},
                recipes,
                Table((), [*versions.items()]),
            )
        return write_text(path, page, overwrite)

    def _restore(self, folder: Path, manifest: dict[str, Any], members: list["_Member"], report: OnProgress) -> None:
        def read(part: str) -> dict[str, Any]:
            if not is_bare_name(part):
                raise ValueError(f"{part!r} is not the name of a part")
            return read_part(folder / part)

        for done, member in enumerate(members):
            report(Progress("Opening", done, len(members), "variants"))
            content = {**read(member.weights), **(read(member.about) if member.about else {})}
            loaded = rebuild_variant(content, self.original, folder / member.weights)
            variant = self._variants[member.name] = Variant(member.name, loaded, content["provenance"])
            variant.id, self.colours[member.name] = member.id, member.colour
        version = manifest["version"]
        state = read("results") if version < 3 else {**read(manifest["calibration"]), **read(manifest["state"])}
        self._calibration, self.chosen_selection = state["calibration"], state["selection"]
        self._ballots.votes = state["votes"]
        self._tell_results()
        if version < 3:
            log = self._log_of_version_1(state["results"]) if version == 1 else state["log"]
        else:
            log = [each for part in manifest["log"] for each in read(part)["log"]]
            self._unfinished = tuple(read(job["part"])["job"] for job in manifest["jobs"])
        for measurement in log:
            self.results.add(measurement)

    def _log_of_version_1(self, latest: dict[str, Any]) -> list[Measurement]:
        """It had the latest result of each measure, and worked out the ratings whenever they were shown."""
        results = {**latest, "ratings": self.arena.ratings()}
        return [self._entry(MEASURES[name], result, {}) for name, result in results.items() if result]


@dataclass(frozen=True)
class _Member:
    """A variant, and the names of its parts. Before version 3 it had one, which was named after its place."""

    name: str
    colour: int
    id: str
    weights: str
    about: str | None

    @classmethod
    def listed(cls, index: int, entry: dict[str, Any], version: int) -> Self:
        parts = (entry["weights"], entry["about"]) if version >= 3 else (f"variant-{index}", None)
        return cls(str(entry["name"]), int(entry["colour"]), str(entry.get("id") or new_id()), *parts)


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, OSError, SafetensorError, TextError) as error:
        cause = getattr(error, "cause", first_line(error)).rstrip(".")
        reason = f"{error} is missing or unknown" if isinstance(error, KeyError) else cause
        raise CheckpointError(f"The study in {folder} is damaged: {reason}.", "Restore it from a copy.") from error
