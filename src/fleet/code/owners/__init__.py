"""File ownership and commit attribution."""
