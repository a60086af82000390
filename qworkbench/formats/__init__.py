"""One file or folder for each checkpoint format. `common.format` says what a format provides."""
