"""A recipe says how to quantize. It knows no model: `pipeline.plan` fits it to one."""

from qworkbench.recipe.methods import METHODS, Method
from qworkbench.recipe.patterns import covered, matches
from qworkbench.recipe.recipe import NAMED_RECIPES, Recipe
from qworkbench.recipe.scheme import GRIDS, Scheme

__all__ = ["GRIDS", "METHODS", "NAMED_RECIPES", "Method", "Recipe", "Scheme", "covered", "matches"]
