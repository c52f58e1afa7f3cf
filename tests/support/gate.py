"""Runs the gate of `fleet check` in this process."""

from fleet.api import load_settings
from fleet.checks.gate import run_gate
from fleet.config.options import Options


def evaluate_gate(repo, text="", code='targets="ray"', base=None, staged=False):
    return run_gate(load_settings(Options(config=repo.write_config(text, code))), base, staged=staged)
