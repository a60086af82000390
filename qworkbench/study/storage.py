"""Save a study, open it again, and write it up.

A saved study is a folder. `study.json` names the original and the variants. The results are a JSON file with their
arrays beside it, and so is each variant, with only what sets it apart from the original.
"""

import json
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from datetime import date
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from qworkbench.core import record
from qworkbench.core.display import Table
from qworkbench.core.errors import CheckpointError, TextError, first_line, whole_number
from qworkbench.core.files import expanded, read_json, write_text
from qworkbench.formats.common.contents import STUDY_FILE
from qworkbench.formats.common.delta import describe_variant, rebuild_variant
from qworkbench.formats.common.folder import check_destination, staged
from qworkbench.formats.common.provenance import Provenance, library_versions
from qworkbench.formats.common.save import write_checkpoint
from qworkbench.hardware.devices import explaining_memory_errors
from qworkbench.measures.common.measure import MEASURES
from qworkbench.models.fingerprint import Fingerprint
from qworkbench.models.loading.source import Source, in_library, loaders_of
from qworkbench.study.report import report_page
from qworkbench.study.results import Measurement
from qworkbench.study.state import StudyState
from qworkbench.study.variant import Variant, new_id

STUDY_VERSION = 2


class StorageMethods(StudyState):
    """The part of `Study` that writes and reads files."""

    def save(self, folder: str | PathLike[str], *, overwrite: bool = False) -> Path:
        """Keep the variants, calibration, results and votes. The original is named, or copied if no files hold it."""
        original = self.original
        with self.lock:
            destination = check_destination(Path(folder), original.folder, overwrite, STUDY_FILE)
            fingerprint = Fingerprint.of(original.model)
            location = original.location if self._as_loaded in (None, fingerprint) else None  # it may have been edited
            with staged(destination, STUDY_FILE, overwrite=overwrite) as stage:
                if location is None:
                    write_checkpoint(original, Provenance(), stage / "original", "dense", False)
                else:
                    with in_library():  # it may not be the one that came with the model
                        original.tokenizer.save_pretrained(stage / "tokenizer")
                for index, variant in enumerate(self._variants.values()):
                    content = describe_variant(variant.loaded, original, stage / f"variant-{index}")
                    _write(stage / f"variant-{index}", {**content, "provenance": variant.provenance})
                state = {"calibration": self._calibration, "selection": self.chosen_selection, "log": [*self.results]}
                _write(stage / "results", {**state, "votes": self.arena.votes})
                about = {"name": original.name, "location": location, "dtype": self._asked_dtype}
                if original.adapter and original.source:
                    about["base"] = original.source.location if location else None
                manifest = {
                    "version": STUDY_VERSION,
                    "made_with": library_versions(),
                    "original": {**about, "fingerprint": asdict(fingerprint)},
                    "variants": [{"name": n, "id": v.id, "colour": self.colours[n]} for n, v in self._variants.items()],
                    "measures": sorted({each.measure for each in self.results}),
                }
                (stage / STUDY_FILE).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
        return destination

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
            members = [(str(v["name"]), int(v["colour"]), str(v.get("id") or new_id())) for v in manifest["variants"]]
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
            cls, tokenizer=tokenizer, trust_remote_code=trust_remote_code, **placing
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
        with _reading(path), explaining_memory_errors("Open it on another device."):
            study._restore(path, members, version)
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

    def _restore(self, folder: Path, members: list[tuple[str, int, str]], version: int) -> None:
        for index, (name, colour, id) in enumerate(members):
            content = _read(folder / f"variant-{index}")
            loaded = rebuild_variant(content, self.original, folder / f"variant-{index}")
            self._variants[name], self.colours[name] = Variant(name, loaded, content["provenance"]), colour
            self._variants[name].id = id
        state = _read(folder / "results")
        self._calibration, self.chosen_selection = state["calibration"], state["selection"]
        self._ballots.votes = state["votes"]
        self._tell_results()
        for measurement in self._log_of_version_1(state["results"]) if version == 1 else state["log"]:
            self.results.add(measurement)

    def _log_of_version_1(self, latest: dict[str, Any]) -> list[Measurement]:
        """It had the latest result of each measure, and worked out the ratings whenever they were shown."""
        results = {**latest, "ratings": self.arena.ratings()}
        return [self._entry(MEASURES[name], result, {}) for name, result in results.items() if result]


def _write(stem: Path, content: dict[str, Any]) -> None:
    writer = record.Writer()
    stem.with_suffix(".json").write_text(json.dumps(writer.write(content)), encoding="utf-8")
    save_file(writer.tensors, stem.with_suffix(".safetensors"))


def _read(stem: Path) -> dict[str, Any]:
    # Copied, so that nothing goes on depending on the file.
    tensors = {key: tensor.clone() for key, tensor in load_file(stem.with_suffix(".safetensors")).items()}
    return record.read(read_json(stem.with_suffix(".json")), tensors)


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, OSError, SafetensorError, TextError) as error:
        cause = getattr(error, "cause", first_line(error)).rstrip(".")
        reason = f"{error} is missing or unknown" if isinstance(error, KeyError) else cause
        raise CheckpointError(f"The study in {folder} is damaged: {reason}.", "Restore it from a copy.") from error
