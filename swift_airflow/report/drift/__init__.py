"""Build and render drift results."""
