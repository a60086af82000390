"""The card of a repository on the hub, which holds one checkpoint or a ladder of them.

It is made from each checkpoint's record and its own card. Those may name the maker's files, and this does not.
"""

import ast
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from qworkbench.core.display import size
from qworkbench.formats.common.card import as_code, as_plain, front_matter, recipe_section, scorecard_section
from qworkbench.formats.common.provenance import Provenance

_USAGE = re.compile(r"^## Loading it\n\n```python\n(.*?)\n```", re.DOTALL | re.MULTILINE)
_LOADED_BY = re.compile(r"""(?:from_pretrained|qw\.load)\(('[^'\\]*'|"[^"\\]*")""")
_READERS = re.compile(r"^- \*\*(?:Runs in|Not checked in|Made with):\*\* .*$", re.MULTILINE)


@dataclass(frozen=True)
class Entry:
    """A checkpoint in a repository. `folder` is where it lies there, or "" at the top. `card` was saved with it."""

    folder: str
    format: str
    kind: str
    weight_bytes: int
    provenance: Provenance
    card: str


def hub_card(repo: str, entries: Sequence[Entry], licence: Mapping[str, Any]) -> str:
    """`licence` has the keys that the source's card has for it."""
    first = entries[0]
    kind = "packed" if all(entry.kind == "packed" for entry in entries) else "mixed"
    original, base = first.provenance.original, first.provenance.base
    merged = f", an adapter merged into {as_code(base)}," if base else ""
    sections = [
        front_matter(original, [*dict.fromkeys(entry.format for entry in entries)], kind, licence),
        f"# {as_code(first.folder if len(entries) == 1 and first.folder else repo)}",
        f"Made from {as_code(original)}{merged} with qworkbench." if original else "Saved with qworkbench.",
        scorecard_section(first.provenance.scorecard) if first.provenance.scorecard and len(entries) == 1 else "",
        "## Sizes and losses",
        _table(repo, entries),
    ]
    for entry in entries:
        sections += [
            f"## {as_code(entry.folder)}" if len(entries) > 1 else "## Loading it",
            scorecard_section(entry.provenance.scorecard) if entry.provenance.scorecard and len(entries) > 1 else "",
            "\n".join(_READERS.findall(entry.card)),
            *_commands(repo, entry),
        ]
    if len(entries) == 1:
        sections += ["## Recipe", recipe_section(first.provenance)]
    return "\n\n".join(filter(None, sections)) + "\n"


def _table(repo: str, entries: Sequence[Entry]) -> str:
    """KLs that were measured in different ways cannot be compared, so each then has the number of its note."""
    ways = {q["protocol"]: q["original_perplexity"] for entry in entries if (q := entry.provenance.quality)}
    marks = {way: f"({number}) " * (len(ways) > 1) for number, way in enumerate(ways, 1)}
    lines = [
        "| Checkpoint | Format | Weights | KL from the original | Top-1 agreement | Perplexity |",
        "|---" * 6 + "|",
    ]
    for entry in entries:
        figures = ["not measured", "", ""]
        if quality := entry.provenance.quality:
            error = "" if quality["kl_stderr"] is None else f" ± {quality['kl_stderr']:.4f}"
            kl = f"{marks[quality['protocol']]}{quality['kl']:.4f}{error}"
            figures = [kl, f"{quality['top1_agreement']:.1%}", f"{quality['perplexity']:.3f}"]
        name, stored = entry.folder or repo.partition("/")[2], f"{entry.format} ({entry.kind})"
        lines.append(f"| {' | '.join([as_plain(name), as_plain(stored), size(entry.weight_bytes), *figures])} |")
    notes = [
        f"{marks[way]}Measured in qworkbench on {as_code(way)}. The original's perplexity there is {perplexity:.3f}, "
        "and ± is one standard error."
        for way, perplexity in ways.items()
    ]
    return "\n\n".join(["\n".join(lines), *notes])


def _commands(repo: str, entry: Entry) -> list[str]:
    """The saved card loads it by the name of its folder. What can read from the hub gets the repository's instead."""
    usage = found[1] if (found := _USAGE.search(entry.card)) else ""
    if not (quoted := _LOADED_BY.search(usage)):
        usage = f"import qworkbench as qw\n\nmodel = qw.load({(name := entry.folder or repo)!r}).model"
    else:
        name = ast.literal_eval(quoted[1])
    place = entry.folder or repo
    usage = usage.replace(f"({name!r}", f"({place!r}")
    usage = usage.replace(f"vllm serve {shlex.quote(name)}", f"vllm serve {shlex.quote(place)}")
    local = entry.folder or repo.partition("/")[2]
    usage, files = re.subn(  # other runtimes take the path of a file
        rf"(?<= -[mf] )('?){re.escape(name)}/([^\s']+)\1", lambda path: shlex.quote(f"{local}/{path[2]}"), usage
    )
    where = f"--include {shlex.quote(f'{entry.folder}/*')} --local-dir ." if entry.folder else f"--local-dir {local}"
    return [f"```sh\nhf download {repo} {where}\n```" if files or entry.folder else "", f"```python\n{usage}\n```"]
