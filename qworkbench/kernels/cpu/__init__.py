"""Kernels for the CPU. They are compiled on the user's machine, by the LLVM that comes with numba."""
