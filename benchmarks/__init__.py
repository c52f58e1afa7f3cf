"""Performance benchmarks against baselines, and accuracy checks that need real repositories."""

import tests  # noqa: F401  Sets the environment variables that keep Google's client offline.
