"""Parsers for column names, cell values, dates and settings."""
