"""Load and place a model, find its blocks, and run them one at a time."""
