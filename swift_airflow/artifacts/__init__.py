"""The stored formats of references, batches, results and histories."""
