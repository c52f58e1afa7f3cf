"""Analysis of the code that still depends on the targets."""
