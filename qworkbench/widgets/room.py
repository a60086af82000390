"""Which sizes a model can be given for a runtime, and three of them to suggest."""

from dataclasses import dataclass, replace

from qworkbench.formats.common.runtimes import Target
from qworkbench.planning.size import SizeSearch
from qworkbench.recipe import Recipe
from qworkbench.study import Study

# How far each lies from the smallest possible to the largest. For a large model they come to 3.7, 5 and 6.6 bits.
SUGGESTED = {"Small": 0.25, "Medium": 0.45, "Large": 0.7}


@dataclass(frozen=True)
class Sizes:
    """The fewest and the most bytes that the weight files can take. With `conflicts`, it cannot run there at all."""

    smallest: int = 0
    largest: int = 0
    conflicts: tuple[str, ...] = ()

    def suggested(self) -> dict[str, str]:
        """As a recipe's `size` takes them, in the fewest digits that tell them apart."""
        counts = [self.smallest + share * (self.largest - self.smallest) for share in SUGGESTED.values()]
        for digits in range(2, 12):
            rounded = [float(f"{count:.{digits}g}") for count in counts]
            if self.smallest <= rounded[0] < rounded[1] < rounded[2] <= self.largest:
                break
        return dict(zip(SUGGESTED, map(_with_unit, rounded), strict=True))


def sizes_for(study: Study, runtime: str) -> Sizes:
    ample = Recipe(size="1000TB", runtime=runtime)
    plan = study.plan(ample)
    if plan.conflicts:
        return Sizes(conflicts=plan.conflicts)
    search = SizeSearch(
        replace(ample, skip=plan.recipe.skip), study.original, study.structure, Target.named(plan.format, runtime)
    )
    return Sizes(search.smallest, search.largest)


def _with_unit(count: float) -> str:
    unit, scale = next(pair for pair in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3), ("B", 1)) if count >= pair[1])
    return f"{count / scale:.12g}{unit}"
