"""Fold column-wise pipeline steps into a forest over the raw columns."""
