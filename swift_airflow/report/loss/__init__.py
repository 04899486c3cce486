"""Build and render loss results."""
