"""Load a model file's bytes into its library's model object."""
