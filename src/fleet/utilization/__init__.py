"""Machine utilization over time."""
