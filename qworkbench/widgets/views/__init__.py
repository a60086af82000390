"""The views of the Diagnose step. Each also works alone in a cell, and all follow the study's one selection."""
