"""Generate text: decoders, sampling and chat."""
