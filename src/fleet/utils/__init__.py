"""Utilities that do not depend on the migration domain."""

GC_THRESHOLD = 200_000
"""For fleet's own processes. With the default, collecting a history's acyclic objects takes a tenth of a run."""
