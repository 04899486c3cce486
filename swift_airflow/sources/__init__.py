"""Read files, in-memory frames and lake tables as chunks of rows."""
