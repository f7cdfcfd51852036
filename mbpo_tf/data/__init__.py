"""Rows of experience: their layout, pools and batches. NumPy only."""
