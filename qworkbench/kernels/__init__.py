"""Multiply by a packed weight. Every kernel has a plain reference, which checks it and is its fallback."""
