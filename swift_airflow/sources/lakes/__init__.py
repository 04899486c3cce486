"""Read Delta Lake and Iceberg tables: their libraries list the live files, which we then read."""
