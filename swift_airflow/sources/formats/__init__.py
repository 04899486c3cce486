"""Readers for CSV, JSON Lines, Parquet, Arrow IPC and ORC files."""
