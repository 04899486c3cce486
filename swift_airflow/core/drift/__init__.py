"""Drift detection: from rows to counts, period statistics, check results and an evaluation."""
