"""One topic to a file: the measure, its result and its figure. `common/measure.py` says what a measure is."""
