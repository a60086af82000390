"""Run a quantized model: packed layers, their kernels, decoders, and streaming generation."""
