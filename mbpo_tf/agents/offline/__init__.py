"""The algorithms that learn from logged data."""
