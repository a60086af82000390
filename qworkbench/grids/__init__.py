"""The values that a weight may take, and how they are stored."""
