"""Read-only access to Google Cloud, and the stored snapshots."""
