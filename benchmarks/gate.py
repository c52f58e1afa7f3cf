"""Benchmark `fleet check` with 20 stages against `import pandas`."""

import re
import sys
from functools import cache

import fleet
from benchmarks.generated import write_config
from benchmarks.timing import FLEET_COMMAND, measure_min_time, print_multiple, run_command


def compare_gate(subject, temp_directory):
    checkout = create_checkout(subject.paths[0], temp_directory / "checkout")
    config = write_config(temp_directory / "gate.toml", [checkout], subject, stages=20)
    m = fleet.load(config)
    remaining = next(path for path in m.uses["path"] if path.endswith(".py"))
    ordinary = next(path for path in m.dependents["path"] if path.endswith(".py") and "test" not in path)
    changes = (
        ("edits an ordinary file", ordinary, "x = 1", set()),
        ("edits a remaining file", remaining, "x = 1", set()),
        ("undoes a stage", remaining, f"import {subject.target}.banned", {"s0"}),
    )
    for change, path, line, regressed_stages in changes:
        run_command("git", "checkout", "-q", ".", cwd=checkout)
        with (checkout / path).open("a") as stream:
            stream.write(f"\n{line}\n")
        seconds, output = measure_min_time(
            lambda: run_command(*FLEET_COMMAND, "check", "--base=HEAD", "--config", config, exit_codes=(0, 1)), 5
        )
        assert set(re.findall(r"regresses in the stage .* \((\w+)\)", output)) == regressed_stages
        print_multiple(f"`fleet check` with 20 stages, on a change that {change}", seconds, time_pandas_import(), 2)


@cache
def time_pandas_import():
    return measure_min_time(lambda: run_command(sys.executable, "-c", "import pandas"), 5)[0]


def create_checkout(path, checkout):
    """Create a sparse checkout of `*.py`, so that a partial clone without large blobs is sufficient."""
    run_command("git", "clone", "-q", "--shared", "--no-checkout", path, checkout)
    run_command("git", "sparse-checkout", "set", "--no-cone", "*.py", cwd=checkout)
    run_command("git", "checkout", "-q", cwd=checkout)
    return checkout
