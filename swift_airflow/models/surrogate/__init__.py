"""Fit a surrogate forest to the predictions of a model that cannot be read exactly."""
