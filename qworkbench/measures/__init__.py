"""Measure a variant against its original."""
