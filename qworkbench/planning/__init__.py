"""Fit a recipe to a model and a format before any work is done."""
