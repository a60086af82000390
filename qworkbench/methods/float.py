"""Round nothing, so that a transform can be measured and saved by itself."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from qworkbench.core.errors import SettingError
from qworkbench.methods.common.method import METHODS, Method, RotationMethod, ScalingMethod, Solver

if TYPE_CHECKING:
    from qworkbench.recipe import Recipe


@METHODS.add
@dataclass(frozen=True)
class Float(Solver):
    name = "float"
    summary = "Round nothing, to see what a transform does by itself"
    calibrated = local = standalone = rounds = False
    finds_ranges = True

    @classmethod
    def clash(cls, other: type[Method]) -> str | None:
        return None if issubclass(other, RotationMethod | ScalingMethod) else "it rounds nothing"

    def check(self, recipe: "Recipe") -> None:
        if not recipe.stack.having("transforms"):
            raise SettingError("By itself, 'float' changes nothing.", "Put a transform first, as in 'awq+float'.")
        others = ("activations", "kv_cache", "head_bits", "embedding_bits")
        if rounded := [name for name in others if getattr(recipe, name)]:
            raise SettingError("The method 'float' rounds nothing.", f"Leave out {' and '.join(rounded)}.")
