"""Rows of the code frames, aggregated over all repositories."""
