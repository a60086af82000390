"""Open a model from a folder, the hub or an object, and place it."""
