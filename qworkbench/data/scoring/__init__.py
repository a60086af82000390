"""What the scorecard measures on: prose, code, mathematics, other languages, prompts, and one long text.

The files here are model-written. They are always at hand, and share nothing with the calibration's mixture.
"""
