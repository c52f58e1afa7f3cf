"""Benchmark the report on a synthetic migration at its base size, and with each dimension scaled by 10."""

import json
from typing import NamedTuple

from benchmarks import generated
from benchmarks.subject import Subject
from benchmarks.timing import (
    FLEET_COMMAND,
    clear_cache,
    measure_min_time,
    measure_peak_megabytes,
    print_limit_check,
    run_command,
)

FILES, COMMITS, STAGES = 500, 300, 20


class Cost(NamedTuple):
    cold: float
    warm: float
    megabytes: float
    remaining: int


def measure_growth(temp_directory):
    small, large = temp_directory / "usual", temp_directory / "large"
    generated.write_repository(small, FILES, COMMITS)
    generated.write_repository(large, 10 * FILES, 10 * COMMITS)
    copies = [temp_directory / f"copy-{number}" for number in range(10)]
    for copy in copies:
        run_command("git", "clone", "-q", "--bare", small, copy)

    baseline = _measure_report(temp_directory / "usual.toml", [small], STAGES)
    scaled = {
        "files and commits": _measure_report(temp_directory / "files.toml", [large], STAGES),
        "stages": _measure_report(temp_directory / "stages.toml", [small], 10 * STAGES),
        "repositories": _measure_report(temp_directory / "repositories.toml", copies, STAGES),
    }
    assert scaled["stages"].remaining * 10 == scaled["repositories"].remaining == baseline.remaining * 10
    for dimension, cost in scaled.items():
        for state, before, after in (("cold", baseline.cold, cost.cold), ("warm", baseline.warm, cost.warm)):
            print_limit_check(
                f"Ten times the {dimension}, {state} ({before:.1f} s to {after:.1f} s)", after / before, 11, "times"
            )
        print_limit_check("Its largest process", cost.megabytes, 1000, "MB")


def _measure_report(config, paths, stages):
    subject = Subject.from_paths(paths, "ray")
    generated.write_config(config, paths, subject, stages)
    output_directory = config.with_name(f"{config.stem}-report")
    command = *FLEET_COMMAND, "report", "--config", config, "--as-of", subject.day, "--out", output_directory
    cold, megabytes = measure_min_time(lambda: measure_peak_megabytes(*command), 1, clear_cache)
    warm, _ = measure_min_time(lambda: run_command(*command), 1)
    summary = json.loads((output_directory / f"weekly-{subject.day}.json").read_text())
    assert len(summary["stages"]) == stages
    return Cost(cold, warm, megabytes, len(summary["files"]))
