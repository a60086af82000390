"""Write a study as parts: each a JSON file with its arrays beside it. `study.json` names the parts that count.

A part is never changed once it is written. So a second write adds only what is new, and until `study.json` has been
replaced, the folder holds the whole of the write before.
"""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors.torch import load_file, save_file

from qworkbench.core import record
from qworkbench.core.files import read_json
from qworkbench.core.progress import OnProgress, Progress
from qworkbench.formats.common.contents import STUDY_FILE
from qworkbench.formats.common.delta import describe_variant
from qworkbench.formats.common.provenance import Provenance, library_versions
from qworkbench.formats.common.save import write_checkpoint
from qworkbench.models.fingerprint import Fingerprint
from qworkbench.models.loading.source import in_library
from qworkbench.study.making_room import original_on_disk
from qworkbench.study.results import Measurement

if TYPE_CHECKING:
    from qworkbench.study.state import StudyState

STUDY_VERSION = 3
KINDS = ("variant", "provenance", "calibration", "state", "results", "job")


class StudyWriter:
    """`fits(bytes)` is asked before anything large is added. What does not fit is left out, until a later write.

    `manifest` and `log` are those of the study that the folder holds already. Its variants are not written again.
    """

    def __init__(
        self,
        folder: Path,
        fits: Callable[[int], bool] = lambda _: True,
        manifest: dict[str, Any] | None = None,
        log: Sequence[Measurement] = (),
    ) -> None:
        self._folder, self._fits = folder, fits
        self._original: dict[str, Any] | None = manifest["original"] if manifest else None
        self._weights: dict[str, str] = {v["id"]: v["weights"] for v in manifest["variants"]} if manifest else {}
        self._sizes: dict[str, int] = {}  # so that a variant which did not fit is not gathered at each write
        self._small: dict[object, tuple[tuple[object, ...], str]] = {}  # what each part was made from, and its name
        self._runs: list[tuple[tuple[Measurement, ...], str]] = [(tuple(log), "")]  # the log, and its parts' names

    def write(self, study: "StudyState", report: OnProgress, jobs: Sequence[Any] = ()) -> None:
        self._original = self._original or self._write_original(study, report)
        if self._original is None:
            return
        variants, members = list(study.variants.items()), []
        for done, (name, variant) in enumerate(variants):
            report(Progress("Saving", done, len(variants), "variants"))
            if variant.id not in self._weights and self._fits(self._sizes.get(variant.id, 0)):
                stem = self._free("variant")
                with original_on_disk(study):
                    content = describe_variant(variant.loaded, study.original, self._folder / stem)
                    if self._put_if_it_fits(stem, content, variant.id):
                        self._weights[variant.id] = stem
                    del content
            if variant.id in self._weights:
                made = {"provenance": variant.provenance, "load_seconds": variant.loaded.load_seconds}
                parts = {"weights": self._weights[variant.id], "about": self._part("provenance", made, variant.id)}
                members.append({"name": name, "id": variant.id, "colour": study.colours.get(name, 0), **parts})
        manifest: dict[str, Any] = {
            "version": STUDY_VERSION,
            "made_with": library_versions(),
            "original": self._original,
            "device": study.model.device.type,
            "variants": members,
            "calibration": self._part("calibration", {"calibration": study.calibration}),
            "state": self._part("state", {"selection": study.chosen_selection, "votes": study.arena.votes}),
            "log": self._write_log(tuple(study.results)),
            "measures": sorted({each.measure for run, _ in self._runs for each in run}),
            "jobs": [{"name": job.name, "part": self._part("job", {"job": job}, job.id)} for job in jobs],
        }
        draft = self._folder / f"{STUDY_FILE}.draft"
        draft.write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
        _flush(draft)
        draft.replace(self._folder / STUDY_FILE)
        self._delete_all_but({*_named_in(manifest)})

    def _write_original(self, study: "StudyState", report: OnProgress) -> dict[str, Any] | None:
        original, fingerprint = study.original, Fingerprint.of(study.model)
        location = original.location if study._as_loaded in (None, fingerprint) else None  # it may have been edited
        if not self._fits(0 if location else original.stored_bytes):
            return None
        if location is None:
            write_checkpoint(original, Provenance(), self._folder / "original", "dense", True, report=report)
        else:
            with in_library():  # it may not be the one that came with the model
                original.tokenizer.save_pretrained(self._folder / "tokenizer")
        about = {"name": original.name, "location": location, "dtype": study._asked_dtype}
        if original.adapter and original.source:
            about["base"] = original.source.location if location else None
        return {**about, "fingerprint": asdict(fingerprint)}

    def _write_log(self, log: tuple[Measurement, ...]) -> list[str]:
        """New measurements make a new part. One that has lost some is written again, so that they leave the disk."""
        times = {each.time for run, _ in self._runs for each in run}  # a rename keeps these, in new objects
        known = tuple(each for each in log if each.time in times)
        present = set(known)
        left = [(tuple(each for each in run if each in present), run, stem) for run, stem in self._runs]
        if tuple(each for rest, _, _ in left for each in rest) != known:
            left = [(known, (), "")]
        runs = [
            (rest, stem if stem and rest == run else self._put(self._free("results"), {"log": rest}))
            for rest, run, stem in left
            if rest
        ]
        new, stem = tuple(each for each in log if each not in present), self._free("results")
        if new and self._put_if_it_fits(stem, {"log": new}, "log"):
            runs.append((new, stem))
        self._runs = runs
        return [stem for _, stem in runs]

    def _part(self, kind: str, content: dict[str, Any], key: str = "") -> str:
        """It is written again only when one of its values is another object, since state is replaced and not edited."""
        sources, stem = self._small.get((kind, key), ((), ""))
        if not stem or any(old is not new for old, new in zip(sources, content.values(), strict=True)):
            stem = self._put(self._free(kind), content)
            self._small[kind, key] = tuple(content.values()), stem
        return stem

    def _free(self, kind: str) -> str:
        taken = {entry.stem for entry in self._folder.glob(f"{kind}-*")}
        return next(stem for number in count() if (stem := f"{kind}-{number}") not in taken)

    def _put(self, stem: str, content: dict[str, Any]) -> str:
        writer = record.Writer()
        return self._store(stem, json.dumps(writer.write(content)), writer)

    def _put_if_it_fits(self, stem: str, content: dict[str, Any], key: str) -> bool:
        writer = record.Writer()
        text = json.dumps(writer.write(content))
        self._sizes[key] = len(text) + sum(tensor.nbytes for tensor in writer.tensors.values())
        return self._fits(self._sizes[key]) and bool(self._store(stem, text, writer))

    def _store(self, stem: str, text: str, writer: record.Writer) -> str:
        words, arrays = self._folder / f"{stem}.json", self._folder / f"{stem}.safetensors"
        words.write_text(text, encoding="utf-8")
        save_file(writer.tensors, arrays)
        _flush(words, arrays)
        return stem

    def _delete_all_but(self, stems: set[str]) -> None:
        self._weights = {id: stem for id, stem in self._weights.items() if stem in stems}
        self._small = {key: part for key, part in self._small.items() if part[1] in stems}
        for entry in [entry for kind in KINDS for entry in self._folder.glob(f"{kind}-*") if entry.stem not in stems]:
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


def read_part(stem: Path) -> dict[str, Any]:
    # Copied, so that nothing goes on depending on the file.
    tensors = {key: tensor.clone() for key, tensor in load_file(stem.with_suffix(".safetensors")).items()}
    return record.read(read_json(stem.with_suffix(".json")), tensors)


def _named_in(manifest: dict[str, Any]) -> Iterator[str]:
    yield from (manifest["calibration"], manifest["state"], *manifest["log"])
    yield from (variant[part] for variant in manifest["variants"] for part in ("weights", "about"))
    yield from (job["part"] for job in manifest["jobs"])


def _flush(*paths: Path) -> None:
    for path in paths:
        with path.open("rb+") as file:
            os.fsync(file)
