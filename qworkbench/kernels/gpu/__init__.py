"""Kernels and decoding for CUDA devices."""
