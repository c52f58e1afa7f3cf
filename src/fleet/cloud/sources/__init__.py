"""Readers of assets from Google and from saved files."""
