"""What all grids share. `grid` says what a grid provides, and `qparams` holds what one has fitted."""
