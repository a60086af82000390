"""A recipe says how to quantize. It knows no model: `pipeline.plan` fits it to one."""

from qworkbench.grids.scheme import GRIDS, Scheme
from qworkbench.models.structure.patterns import covered, matches
from qworkbench.recipe.recipe import NAMED_RECIPES, Recipe
from qworkbench.recipe.stack import METHODS, Method

__all__ = ["GRIDS", "METHODS", "NAMED_RECIPES", "Method", "Recipe", "Scheme", "covered", "matches"]
