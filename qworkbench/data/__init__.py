"""Turn any source of text into windows of token ids."""
