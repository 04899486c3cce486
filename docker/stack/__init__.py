"""Seed the demo's data, and run the services of compose.yaml without Docker."""
