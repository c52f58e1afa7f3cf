"""References from one file to another."""
