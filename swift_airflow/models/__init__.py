"""Load models, and convert them to a forest over buckets."""
