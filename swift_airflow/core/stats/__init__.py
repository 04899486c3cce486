"""Mergeable counts, and the distances, tests and thresholds that are computed from them."""
