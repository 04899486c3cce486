"""File access on the local disk and in S3."""
