"""Where a variant came from: enough to make it again. Saved as `recipe.json` and `qworkbench.json`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers

from qworkbench.core.errors import CheckpointError, QWorkbenchError, SettingError, warn
from qworkbench.core.files import read_json
from qworkbench.core.record import stored
from qworkbench.core.version import __version__
from qworkbench.data.calibration_set import Calibration
from qworkbench.models.loading.file_checks import HEADER_BYTES
from qworkbench.models.loading.source import Source
from qworkbench.recipe import Recipe

if TYPE_CHECKING:
    from qworkbench.measures.perplexity import Score
    from qworkbench.planning.plan import Plan

PROVENANCE_VERSION = 1
PROVENANCE_FILE = "qworkbench.json"
RECIPE_FILE = "recipe.json"
CARD_FILE = "README.md"
QUALITY_FIGURES = ("perplexity", "kl", "kl_stderr", "top1_agreement")


@stored("CardScores")
@dataclass(frozen=True)
class CardScores:
    """What a model card says of the scorecard. `kl` has each kind of text's figure and interval, written out."""

    band: str
    verdict: str
    kl: Mapping[str, str]
    method: str
    tokens: int
    state: str = ""  # a hash of the weights and settings that were scored

    @classmethod
    def checked(cls, record: Mapping[str, Any]) -> "CardScores":
        kl = {str(kind): str(figure) for kind, figure in dict(record["kl"]).items()}
        band, verdict, method, state = (str(record[key]) for key in ("band", "verdict", "method", "state"))
        return cls(band, verdict, kl, method, int(record["tokens"]), state)


@stored("Provenance")
@dataclass(frozen=True)
class Provenance:
    """All of it is empty for a checkpoint that came from elsewhere.

    `quality` has its latest figures on held-out text. `seen` is the calibration itself. It may be private, so a saved
    study holds it, and a checkpoint never does.
    `fitted` has the "bytes" and the "format" of a size that it was made to fit.
    `base` is the model that the original was merged into, if that is an adapter.
    `file_bytes` is the size of the weight files that it was loaded from.
    `asked` is the recipe as it was given, before a size was spent, and `loaded_from` is what `qw.load` was given.
    Like `seen`, those two are in no checkpoint.
    """

    original: str | None = None
    recipe: Recipe | None = None
    calibration: Mapping[str, Any] | None = None
    made_with: Mapping[str, str] = field(default_factory=dict)
    notices: tuple[str, ...] = ()
    quality: Mapping[str, Any] | None = None
    seen: Calibration | None = None
    fitted: Mapping[str, Any] | None = None
    base: str | None = None
    scorecard: CardScores | None = None
    file_bytes: int | None = None
    asked: Recipe | None = None
    loaded_from: str | None = None

    @classmethod
    def of_job(
        cls, original: str, plan: "Plan", calibration: Calibration | None, notices: Sequence[str]
    ) -> "Provenance":
        facts = None
        if calibration is not None:
            samples = len(calibration.windows)
            facts = {
                "text": calibration.text,
                "samples": samples,
                "tokens": calibration.tokens,
                "hash": calibration.hash,
            }
        fitted = {"bytes": plan.ceiling.bytes, "format": plan.format} if plan.ceiling else None
        return cls(original, plan.recipe, facts, library_versions(), tuple(notices), seen=calibration, fitted=fitted)

    def measured(self, score: "Score", original: "Score", caveats: Sequence[str]) -> "Provenance":
        quality = {name: getattr(score, name) for name in QUALITY_FIGURES}
        quality |= {"original_perplexity": original.perplexity, "protocol": str(score.protocol)}
        return replace(self, quality=quality | {"caveats": tuple(caveats)})

    def kind(self, packed: bool) -> str:
        """What a model with this history is, given whether it has packed layers."""
        if self.recipe is None:
            return "packed" if packed else "float"
        if not self.recipe.stack.solver.rounds:
            return "transformed"
        return "packed" if packed and not self.recipe.simulations else "simulated"

    def write(self, folder: Path, format: str, kind: str, card: str) -> None:
        if self.recipe:
            self.recipe.save(folder / RECIPE_FILE)
        (folder / CARD_FILE).write_text(card, encoding="utf-8")
        record = {
            "version": PROVENANCE_VERSION,
            "format": format,
            "kind": kind,
            "original": self.original,
            **({"base": self.base} if self.base else {}),
            "calibration": self.calibration,
            "made_with": self.made_with,
            "notices": self.notices,
            "quality": self.quality,
            **({"fitted": self.fitted} if self.fitted else {}),
            **({"scorecard": asdict(self.scorecard)} if self.scorecard else {}),
            "files": sorted([PROVENANCE_FILE, *(entry.name for entry in folder.iterdir())]),
        }
        (folder / PROVENANCE_FILE).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, source: Source, of_file: str | None = None) -> "Provenance":
        """With `of_file`, the record counts only if that file is among those that it was saved with."""
        if (path := source.file(PROVENANCE_FILE)) is None:
            return cls()
        record, recipe = read_json(path, HEADER_BYTES), source.file(RECIPE_FILE)
        try:
            if record["version"] > PROVENANCE_VERSION:
                raise CheckpointError(
                    f"{source.name} is a checkpoint of version {record['version']}, and this release reads up "
                    f"to {PROVENANCE_VERSION}.",
                    "Upgrade qworkbench.",
                )
            if of_file is not None and of_file not in record["files"]:
                return cls()
            # They go into the card of any later save, so they have to be what they seem.
            if quality := record.get("quality"):
                figures = {name: quality[name] for name in (*QUALITY_FIGURES, "original_perplexity")}
                figures = {
                    name: value if name == "kl_stderr" and value is None else float(value)
                    for name, value in figures.items()
                }
                caveats = tuple(map(str, quality.get("caveats", ())))
                quality = figures | {"protocol": str(quality["protocol"]), "caveats": caveats}
            if used := record["calibration"]:
                used = {**used, "text": str(used["text"]), "tokens": int(used["tokens"]), "hash": str(used["hash"])}
            facts = used, dict(record["made_with"]), tuple(map(str, record["notices"])), quality
            scores = CardScores.checked(record["scorecard"]) if record.get("scorecard") else None
            made = _recipe_in(recipe) if recipe else None
            if fitted := record.get("fitted"):
                fitted = {"bytes": int(fitted["bytes"]), "format": str(fitted["format"])}
            return cls(record["original"], made, *facts, fitted=fitted, base=record.get("base"), scorecard=scores)
        except QWorkbenchError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"{path} is damaged ({error!r}).", "Restore it, or delete it to load the weights without it."
            ) from error


def _recipe_in(path: Path) -> Recipe | None:
    """The weights need none of a method's code, so they load where it is not installed."""
    try:
        return Recipe.open(path)
    except SettingError as error:
        warn([f"The weights are loaded without their recipe, which is damaged or needs code not here. {error.cause}"])
        return None


def library_versions() -> dict[str, str]:
    return {"qworkbench": __version__, "torch": str(torch.__version__), "transformers": transformers.__version__}
