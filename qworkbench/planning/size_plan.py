"""The plan of a recipe that has a size: what it is for, what stands in its way, and how much room it takes."""

from collections.abc import Callable
from dataclasses import replace

from qworkbench.core.display import size
from qworkbench.core.errors import SettingError
from qworkbench.formats.common.runtimes import LLAMA_CPP, TRANSFORMERS, VLLM, Target, not_checked
from qworkbench.formats.common.spec import CheckpointSpec
from qworkbench.grids import Scheme
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.structure.blocks import Structure
from qworkbench.planning.budget import at_one_width
from qworkbench.planning.foresight import foreseen
from qworkbench.planning.plan import Plan
from qworkbench.planning.resolve import kept_layers
from qworkbench.planning.size import SizeSearch, even_loss
from qworkbench.recipe import Recipe

SIZE_RUNTIMES = (LLAMA_CPP, TRANSFORMERS, VLLM)  # GGUF has the most grids to choose among


def size_plan(
    asked: Recipe, loaded: LoadedModel, structure: Structure, target: Target, planned: Callable[[Recipe, Target], Plan]
) -> Plan:
    """Which tensor gets which grid is not known until work is done. Spread evenly, they take the same room.

    `planned` gives the plan of an ordinary recipe.
    """
    target = _size_target(asked, loaded, structure, target)
    assert target.format
    asked = target.format.skipping(asked, loaded.model.config)
    uniform = replace(at_one_width(asked), bits=8)
    plan, conflicts, notices = planned(uniform, Target()), [], []
    if not plan.conflicts and not (conflicts := _unfit(asked, loaded, structure, target)):
        try:
            search = SizeSearch(asked, loaded, structure, target)
            even = search.choose(even_loss, timed=False)
            plan = planned(search.recipe(even), target)
            plan = replace(plan, ceiling=search.ceiling, file_bytes=search.file_bytes(even))
            if search.largest < search.ceiling.bytes:
                notices.append(f"With every tensor on its widest grid, the model takes only {size(search.largest)}.")
        except SettingError as error:
            conflicts.append(str(error))
    runtime = target.runtime.name if target.runtime else None
    recipe = replace(asked, runtime=runtime, format=target.format.name, method_settings=plan.recipe.method_settings)
    return replace(
        plan,
        recipe=recipe,
        format=target.format.name,
        conflicts=(*conflicts, *plan.conflicts),
        notices=(*notices, *plan.notices),
    )


def _size_target(asked: Recipe, loaded: LoadedModel, structure: Structure, given: Target) -> Target:
    """With a format. If no runtime is named, it is for the first that takes the model."""
    own = Target.named(asked.format, asked.runtime)
    for ours, theirs in ((own.runtime, given.runtime), (own.format, given.format)):
        if ours and theirs and ours is not theirs:
            raise SettingError(f"The recipe's size is for {ours.name}, not {theirs.name}.", "Name only one of them.")
    format, runtime = own.format or given.format, own.runtime or given.runtime
    spec = _at_eight_bits(asked, loaded, structure)
    if format and not runtime:
        readers = (each for each in SIZE_RUNTIMES if format in each.formats and not not_checked(each, format, spec))
        targets = (Target(format, each) for each in readers)
        return next((each for each in targets if not _unfit(asked, loaded, structure, each)), Target(format))
    runtimes = [runtime] if runtime else [each for each in SIZE_RUNTIMES if not (asked.memory and each.expands)]
    for each in runtimes:
        target = Target(format or Target.named(None, each.name).format_for(spec), each)
        if each is runtimes[-1] or not _unfit(asked, loaded, structure, target):
            break
    return target


def _at_eight_bits(asked: Recipe, loaded: LoadedModel, structure: Structure) -> CheckpointSpec:
    kept = kept_layers(asked, structure)
    return foreseen(asked, loaded, kept, dict.fromkeys(kept, Scheme(8, None, True)))


def _unfit(asked: Recipe, loaded: LoadedModel, structure: Structure, target: Target) -> list[str]:
    """What stands in the way, whatever the size."""
    assert target.format
    if asked.memory and target.runtime and target.runtime.expands:
        return [
            f"{target.runtime.title} expands packed weights to floats as it runs, so they save no memory there. "
            "Give a size, or the runtime llama.cpp or vllm."
        ]
    asked = target.format.skipping(asked, loaded.model.config)
    return target.conflicts(target.format, _at_eight_bits(asked, loaded, structure))
