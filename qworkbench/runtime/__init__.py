"""Run a quantized model: the packed linear layer, its kernels, and streaming generation."""
