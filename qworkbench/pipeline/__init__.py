"""Run a plan, block by block: gather each linear group's statistics, solve it, and move on."""
