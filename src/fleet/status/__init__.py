"""The verdict, actions, changes and drafted plan."""
