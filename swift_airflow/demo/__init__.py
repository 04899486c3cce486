"""A synthetic credit model and its data, for the demos."""
