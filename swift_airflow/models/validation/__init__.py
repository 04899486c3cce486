"""Validate a converted model, and the training settings it omits, on the reference."""
