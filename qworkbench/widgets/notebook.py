"""A study as a notebook: cells that load its model, make its variants again, and measure them as they were."""

from collections.abc import Iterator
from pathlib import Path

from qworkbench.core.display import ORIGINAL
from qworkbench.core.files import write_text
from qworkbench.data.chats import bos_ids
from qworkbench.measures.common.measure import MEASURES
from qworkbench.study import Study
from qworkbench.study.variant import Variant
from qworkbench.widgets.calls import call
from qworkbench.widgets.script import IMPORT, loading, making

KERNEL = {"display_name": "Python 3 (ipykernel)", "language": "python", "name": "python3"}
# By the start of a scored text's name, the `text` that gives it. Of any other, a study keeps only the name.
_TEXTS = {"WikiText-2 test": "wikitext2", "the built-in text (": "builtin"}


def write_notebook(study: Study, path: Path) -> Path:
    import nbformat  # its validators take memory that Binder cannot spare
    from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

    cells = [
        new_markdown_cell("# A qworkbench study\n\nThese cells load its model, and make its variants again."),
        new_code_cell(f"{IMPORT}\n\n{loading(study)}"),
        *map(new_code_cell, making(study, [*study.variants.values()])),
        new_code_cell("study"),
    ]
    measured = dict(_measuring(study))
    for name, lines in measured.items():
        cells += [new_markdown_cell(f"## {MEASURES[name].title}"), new_code_cell(lines)]
    rest = [MEASURES[name].title for name in study.results.overview() if name not in measured]
    note = f"These results are not made again here, and are in the saved study: {'; '.join(rest)}.\n\n" * bool(rest)
    cells += [new_markdown_cell(f"{note}`qw.Workbench(study)` shows all of this in the workbench.")]
    return write_text(
        path, nbformat.writes(new_notebook(cells=cells, metadata={"kernelspec": KERNEL})), overwrite=False
    )


def _measuring(study: Study) -> Iterator[tuple[str, str]]:
    """For each measure that compares variants, the call behind its latest result, if that read a text of ours."""
    latest = study.results.latest
    can_be_made = {name for name, each in study.variants.items() if each.provenance.loaded_from or _has_recipe(each)}

    def names(result: object) -> list[str]:
        return [name for name in getattr(result, "about", ()) if name in can_be_made]

    if (card := latest("scorecard")) and names(card) and " your " not in card.method:
        depth = card.method.partition(" ")[0].lower()
        yield "scorecard", call("study.scorecard", *names(card), **({} if depth == "quick" else {depth: True}))
    if (scores := latest("perplexity")) and (text := _text_named(scores.protocol.text)):
        cut = scores.protocol
        settings = {"seq_len": cut.seq_len, "stride": cut.stride, "windows": cut.planned or cut.windows}
        settings |= {"protocol": "papers"} if bos_ids(study.tokenizer) and not cut.bos else {}
        yield "perplexity", call("study.perplexity", *(names(scores) or [ORIGINAL]), text=text, **settings)
    if latest("frontier"):
        yield "frontier", "study.frontier().plot()"
    if (errors := latest("layer_errors")) and names(errors) and (text := _text_named(errors.text)):
        yield "layer_errors", f"{call('study.layer_errors', *names(errors), text=text)}.plot()"
    if speeds := latest("speed"):
        workloads = [timing.workload for timing in next(iter(speeds.values()))]
        pairs, batches = [*dict.fromkeys(w.pair for w in workloads)], [*dict.fromkeys(w.batch_size for w in workloads)]
        timed = names(speeds) or [ORIGINAL]
        yield "speed", call("study.speed", *timed, pairs=pairs, batch_sizes=batches, beams=workloads[0].beams)


def _has_recipe(variant: Variant) -> bool:
    return variant.recipe is not None and not variant.recipe.stack.solver.takes_function


def _text_named(name: str) -> str | None:
    return next((text for start, text in _TEXTS.items() if name.startswith(start)), None)
