"""Make several variants, and set them side by side."""

from collections.abc import Iterable, Mapping
from os import PathLike
from typing import TYPE_CHECKING

from qworkbench.core.errors import SettingError
from qworkbench.core.files import expanded
from qworkbench.core.progress import OnProgress, reporting
from qworkbench.measures.budget import FRONTIER_LENGTH, FRONTIER_WINDOWS, Frontier, frontier_of
from qworkbench.measures.common.measure import MEASURES
from qworkbench.recipe import Recipe
from qworkbench.study.ladder import check_ladder, rung_name, write_overview
from qworkbench.study.variants import default_name

if TYPE_CHECKING:
    from qworkbench.study import Study


def sweep(
    study: "Study",
    *recipes: Recipe | Iterable[Recipe] | Mapping[str, Recipe],
    out: str | PathLike[str] | None = None,
    overwrite: bool = False,
    progress: OnProgress | None = None,
) -> Frontier:
    """Make a variant by each recipe, and give one table and plot of their KL against their bytes.

    All are checked before any is begun. They share the calibration, and sizes share one pass for sensitivities.

    recipes: several, a list of them, or {name: recipe}.
    out: a folder to save them in, each under the model's name and its own, with the table and the plot.
    """
    named = _named(recipes)
    plans = [study.plan(recipe) for _, recipe in named]
    names = [name for name, _ in named if name is not None]
    for plan in plans:
        plan.check()
        if plan.recipe.stack.solver.takes_function:
            raise SettingError("A sweep has no function for the method 'own'.", "Make that one with study.quantize.")
    for given in names:
        if not isinstance(given, str) or not given.strip():
            raise SettingError(f"{given!r} cannot name a variant.", "Give a word or two.")
        if study.free_name(given) != given or names.count(given) > 1:
            raise SettingError(f"The name {given!r} is taken.", "Choose another.")
    labels = [
        name or plan.recipe.size or default_name(plan.recipe) for (name, _), plan in zip(named, plans, strict=True)
    ]
    stems, made = [rung_name(study.original.name, label) for label in labels], []
    if out is not None:
        check_ladder(expanded(out), stems, study.original.folder, overwrite)

    with reporting(progress) as report:
        for (name, recipe), plan, stem in zip(named, plans, stems, strict=True):
            free = name or study.free_name(default_name(plan.recipe), besides=names)
            variant = study.quantize(recipe, name=free, progress=report)
            made.append(variant.name)
            length = study.original.window_length(FRONTIER_LENGTH)
            study.perplexity(variant, seq_len=length, windows=FRONTIER_WINDOWS, progress=report)
            if out is not None:
                write_overview(variant.save(expanded(out) / stem, file_name=stem, overwrite=overwrite).path)
        frontier = frontier_of(study, made, report)
    study.keep(MEASURES["frontier"], frontier)
    return frontier.with_entries({name: frontier[name] for name in made}, frontier.colours)


def _named(given: Iterable[object]) -> list[tuple[str | None, Recipe]]:
    named: list[tuple[str | None, object]] = []
    for each in given:
        is_list = isinstance(each, Iterable) and not isinstance(each, str)
        named += each.items() if isinstance(each, Mapping) else ((None, one) for one in (each if is_list else [each]))  # type: ignore[attr-defined]
    recipes = [(name, recipe) for name, recipe in named if isinstance(recipe, Recipe)]
    if not recipes or len(recipes) < len(named):
        wrong = next((f"{each!r} is not a recipe." for _, each in named if not isinstance(each, Recipe)), None)
        raise SettingError(wrong or "There is nothing to sweep.", "Give some, as in qw.Recipe(size='Q4_K_M').")
    return recipes
