"""Configured clusters and pools, and whether each cluster can be shut down."""
