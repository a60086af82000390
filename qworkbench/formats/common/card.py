"""A checkpoint's README.md, in the shape of the hub's model cards: what it is, how it was made, how good it is."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from qworkbench.core.display import size
from qworkbench.formats.common.provenance import RECIPE_FILE, CardScores, Provenance
from qworkbench.formats.common.saved import Saved

# What starts HTML, emphasis, a link, a bare address, a formula or a block. An underscore inside a word does not.
_MARKUP = re.compile(r"[\\`*\[\]<>&|~$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[#+=-]", re.IGNORECASE)


def model_card(name: str, saved: Saved, provenance: Provenance, bits_per_weight: float | None) -> str:
    """`saved` says how the checkpoint is loaded by the name of its folder, and not by a path."""
    original = provenance.original
    facts = {
        "Original": original and as_code(original),
        "An adapter, merged into": provenance.base and as_code(provenance.base),
        "Format": f"{saved.format} ({saved.kind})",
        "Size": size(saved.bytes) + (f", {bits_per_weight:.2f} bits per quantized weight" if bits_per_weight else ""),
        "Runs in": ", ".join(saved.runs_in),
        "Not checked in": ", ".join(saved.not_checked),
        "Made with": as_plain(", ".join(f"{library} {version}" for library, version in provenance.made_with.items())),
    }
    sections = [
        front_matter(original, [saved.format], saved.kind, {}),
        f"# {as_code(name)}",
        *([scorecard_section(provenance.scorecard)] if provenance.scorecard else []),
        "\n".join(f"- **{label}:** {value}" for label, value in facts.items() if value),
        *("## Quality", _quality(provenance), "## Recipe", recipe_section(provenance)),
        *("## Loading it", f"```python\n{saved.usage}\n```"),
    ]
    if notices := [*provenance.notices, *saved.notices]:
        sections += ["## Notices", _bullets(notices)]
    return "\n\n".join(sections) + "\n"


def front_matter(original: str | None, formats: Iterable[str], kind: str, licence: Mapping[str, Any]) -> str:
    front = {**licence, "pipeline_tag": "text-generation", "tags": ["qworkbench", *formats]}
    if original and re.fullmatch(r"[\w.-]+/[\w.-]+", str(original)):
        front |= {"base_model": original} | ({"base_model_relation": "quantized"} if kind == "packed" else {})
    return "---\n" + "".join(f"{key}: {json.dumps(value)}\n" for key, value in front.items()) + "---"


def scorecard_section(scores: CardScores) -> str:
    kinds, figures = (" | ".join(map(as_plain, cells)) for cells in (scores.kl, scores.kl.values()))
    table = (
        f"| | {kinds} |\n{'|---' * (len(scores.kl) + 1)}|\n| KL (95% interval) | {figures} |\n\n" if scores.kl else ""
    )
    return f"**Against the original:** {as_plain(scores.verdict)}\n\n{table}{as_plain(scores.method)}."


def _quality(provenance: Provenance) -> str:
    if not (quality := provenance.quality):
        return (
            "It was not measured on text that is known to be held out from its calibration. To have figures here, "
            "call `study.perplexity()` on such text, in a study that has that calibration, before saving."
        )
    caveats = f"\n\n{_bullets(quality['caveats'])}" if quality.get("caveats") else ""
    error = "" if quality["kl_stderr"] is None else f" ± {quality['kl_stderr']:.4f}"
    return (
        "| Model | Perplexity | KL from the original | Top-1 agreement |\n|---|---|---|---|\n"
        f"| Original | {quality['original_perplexity']:.3f} | | |\n"
        f"| This one | {quality['perplexity']:.3f} | {quality['kl']:.4f}{error} | {quality['top1_agreement']:.1%} |\n\n"
        f"Measured in qworkbench before saving, on {as_code(quality['protocol'])}. ± is one standard error.{caveats}"
    )


def recipe_section(provenance: Provenance) -> str:
    if provenance.recipe is None:
        return "It was not quantized by qworkbench, so its recipe is not known."
    text = (
        f"```python\nqw.{provenance.recipe.brief()}\n```\n\n`{RECIPE_FILE}` has every setting, and `--recipe` takes it."
    )
    if used := provenance.calibration:
        text += f" It was calibrated on {used['tokens']:,} tokens of {as_code(used['text'])}"
        text += f" (hash {as_plain(used['hash'][:8])})."
    return text


def _bullets(notices: Iterable[str]) -> str:
    return "\n".join(f"- {as_plain(notice)}" for notice in dict.fromkeys(notices))


def as_plain(text: str) -> str:
    """Words that may quote a user's names or text, as Markdown that shows just those words."""
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))


def as_code(text: str) -> str:
    """A name from elsewhere, as text that Markdown leaves alone."""
    return "`" + re.sub(r"[`\s]+", " ", str(text)) + "`"
