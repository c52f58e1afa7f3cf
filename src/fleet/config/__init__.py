"""The schema of `fleet.toml`, and the options that override it."""
