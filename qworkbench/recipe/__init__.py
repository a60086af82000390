"""A recipe says how to quantize. It knows no model: `planning` fits it to one."""

from qworkbench.recipe.recipe import NAMED_RECIPES, Recipe

__all__ = ["NAMED_RECIPES", "Recipe"]
