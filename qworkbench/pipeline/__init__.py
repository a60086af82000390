"""Plan a recipe, then walk the blocks: gather each stage's statistics, solve it, and move on."""
