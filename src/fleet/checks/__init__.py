"""Stage checks and the CI gate."""
