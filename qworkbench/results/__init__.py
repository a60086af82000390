"""Results: plain, frozen data that can show itself as a table or a plot."""
