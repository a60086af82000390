"""Find a model's blocks and layers, and run them one at a time."""
