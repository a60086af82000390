"""The theme and the charts that figures are made of."""
