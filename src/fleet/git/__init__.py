"""Read-only access to git repositories. Repository content is never imported or executed."""
