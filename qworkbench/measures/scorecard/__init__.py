"""Can I trust it? One row for each variant, on every kind of text and on behaviour, with a verdict.

`material` chooses what is read, and `scoring` fills a `row`. `verdict` puts that in words, by its `bands` and `faults`.
`result` shows all the rows.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any

from qworkbench.core.errors import SettingError, whole_number
from qworkbench.core.progress import OnProgress, Progress
from qworkbench.data.overlap import OVERLAPS
from qworkbench.hardware.devices import explaining_memory_errors
from qworkbench.measures.common.measure import BAR, measure
from qworkbench.measures.scorecard.material import Chosen, choose_material
from qworkbench.measures.scorecard.model_card import card_scores
from qworkbench.measures.scorecard.reference import Reference
from qworkbench.measures.scorecard.result import Scorecard
from qworkbench.measures.scorecard.row import KINDS, Row
from qworkbench.measures.scorecard.scoring import Scorer, has_same_template, lost_stops, settings_hash
from qworkbench.measures.tasks import check_tasks
from qworkbench.models.fingerprint import checksum
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.loading.source import has_vision

if TYPE_CHECKING:
    from qworkbench.study import Study
    from qworkbench.study.variant import Variant


@measure("Scorecard", order=-1, leads=True, exact=True, reused=True, needs_variant=True)
def scorecard(
    study: "Study",
    *variants: "Variant | str",
    thorough: bool = False,
    brief: bool = False,
    windows: int | None = None,
    context: int | None = None,
    text: Any = None,
    prompts: Any = None,
    tasks: str | PathLike[str] | Sequence[str] | None = None,
    include_path: str | PathLike[str] | None = None,
    limit: int | None = None,
    progress: OnProgress = BAR,
) -> Scorecard:
    """Each variant against the original on five kinds of text, long context and replies, with a verdict.

    thorough: go on until each interval is within 10% or the text runs out, and read the model's whole context.
    brief: only four passages of each kind and four chats.
    windows: passages and prompts of each kind. By default, 8.
    context: the length of the long text. By default up to 4,096 tokens; 0 leaves it out.
    text: your own, as `perplexity` takes it, for a further column.
    prompts: a list of your own, or a file with one on each line. The original's replies are a further column.
    tasks: lm-eval's, with `include_path` and `limit`, as `Study.tasks` takes them.
    """
    chosen, original = study.chosen(variants), study.original
    if tasks is not None:
        check_tasks(tasks, include_path)
        limit = None if limit is None else whole_number("limit", limit, 1)
    elif (include_path, limit) != (None, None):
        raise SettingError("include_path and limit are only for tasks.", "Name some tasks, or leave them out.")
    read = choose_material(original, thorough, brief, windows, context, text, prompts)
    seen = (study.with_overlap_notices(each, chosen.values()).notices for each in read.evaluations)
    notices = tuple(dict.fromkeys([*read.notices, *(notice for each in seen for notice in each)]))
    card = Scorecard({}, {}, read.method, original.stored_bytes, notices=notices)
    known = study.known("scorecard", lambda earlier: earlier.method == read.method, chosen)
    total = len(chosen) * read.material.steps

    with explaining_memory_errors("Give a shorter context, or remove some variants."):
        reference = _reference(study)
        for place, (name, variant) in enumerate(chosen.items()):
            tell = partial(_tell, progress, card, name, study.colours, place * read.material.steps, total)
            row = _blank_row(study, variant)
            if name in known and known[name].settings == row.settings:
                row = replace(known[name], tasks=())
            else:
                tell(row, 0)
                row = Scorer(reference, variant.loaded, name, row, tell).run(read.material)
            card = card.with_entries({**card.entries, name: row}, study.colours)
            _put_on_card(study, variant, row, read)
            tell(row, read.material.steps)
        card = replace(card, original_speed=reference.speed if read.material.timed else None)
    if tasks is not None and (sound := [name for name, row in card.items() if not row.failure]):

        def meanwhile(event: Progress) -> None:
            progress(replace(event, partial=card))

        found = study.tasks(*sound, tasks=tasks, include_path=include_path, limit=limit, progress=meanwhile)
        rows = {name: replace(row, tasks=tuple(found.get(name, ()))) for name, row in card.items()}
        card = replace(card, entries=rows, task_settings=str(found.protocol))
        for name in sound:
            _put_on_card(study, chosen[name], rows[name], read)
    return card


def _tell(
    report: OnProgress,
    card: Scorecard,
    name: str,
    colours: Mapping[str, int],
    before: int,
    total: int,
    row: Row,
    steps: int,
) -> None:
    figures = ", ".join(f"{KINDS[kind]} {kl:#.2g}" for kind, kl in row.kl.items())
    so_far = card.with_entries({**card.entries, name: row}, colours) if row.columns or row.finished else card
    report(Progress("Scoring", before + steps, total, "passages", so_far, figures and f"KL on {figures}"))


def _reference(study: "Study") -> Reference:
    key = checksum(study.model), settings_hash(study.original)
    if study.cache.get(Reference, (None,))[0] != key:
        study.cache[Reference] = key, Reference(study.original)
    return study.cache[Reference][1]


def _blank_row(study: "Study", variant: "Variant") -> Row:
    held = variant.file_bytes
    return Row(
        bytes=held,
        bits_per_weight=8 * held / _weight_count(study.original, variant.loaded),
        calibrated=variant.recipe.calibrated if variant.recipe else None,
        fitted=variant.provenance.fitted is not None,
        lost_stops=lost_stops(study.original, variant.loaded),
        same_template=has_same_template(study.original, variant.loaded),
        settings=settings_hash(study.original, variant.loaded),
    )


def _weight_count(original: LoadedModel, variant: LoadedModel) -> int:
    """A GGUF of a vision model holds the language model alone."""
    model = original.model
    if has_vision(model.config) and not has_vision(variant.model.config):
        return sum(
            each.numel() for each in {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
        )
    return int(model.num_parameters())


def _put_on_card(study: "Study", variant: "Variant", row: Row, read: Chosen) -> None:
    """Unless it was calibrated on what is scored."""
    if not any(OVERLAPS in notice for notice in study.with_overlap_notices(read.evaluations[0], [variant]).notices):
        scores = card_scores(
            row, read.public_method, checksum(variant.model) + row.settings, variant.provenance.scorecard
        )
        variant.provenance = replace(variant.provenance, scorecard=scores)
