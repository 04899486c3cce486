"""Render results as alert text, terminal tables, SVG charts and HTML pages."""
