"""Benchmark the report and the commands on a clone of Marin, with the plan in data/marin.toml."""

import json
import tomllib
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory

import fleet
from benchmarks.gate import create_checkout, time_pandas_import
from benchmarks.stock import time_baseline_pipeline
from benchmarks.timing import (
    FLEET_COMMAND,
    clear_cache,
    measure_min_time,
    print_limit_check,
    print_multiple,
    print_speedup,
    run_command,
)

CONFIG = Path(__file__).parents[1].resolve() / "data/marin.toml"
# Ray's code is still present on this day.
MIGRATION_DAY = date(2026, 4, 10)
# The first commit is unrelated to the migration. The second adds uses, so the gate reads the history.
GATE_COMMITS = {"c013dbf5a0": "passes", "002f61b62f": "fails"}


def compare_weekly_reports(clone, temp_directory, previous_day, day):
    """Time a cold report on `previous_day`, then one on `day`, which must equal a cold report on `day`."""
    baseline = time_baseline_pipeline(temp_directory)
    cold, _ = measure_min_time(lambda: _run_report(clone, previous_day), 1, clear_cache)
    print_speedup(f"The first report on Marin, {previous_day}, cold", cold, baseline, 0.5)
    incremental, summary = measure_min_time(lambda: _run_report(clone, day), 1)
    print_speedup(f"Next week's report on Marin, {day}", incremental, baseline, 2)
    clear_cache()
    assert summary == _run_report(clone, day)


def _run_report(clone, day):
    with TemporaryDirectory() as output_directory:
        options = "--config", CONFIG, "--repo", clone, "--as-of", day, "--out", output_directory
        run_command(*FLEET_COMMAND, "report", *options)
        return json.loads(Path(output_directory, f"weekly-{day}.json").read_text())


def compare_marin_gate(clone, temp_directory):
    checkout = create_checkout(clone, temp_directory / "marin-checkout")
    command = *FLEET_COMMAND, "check", "--config", CONFIG, "--repo", checkout, "--base", "HEAD~"
    for commit, outcome in GATE_COMMITS.items():
        run_command("git", "checkout", "-q", commit, cwd=checkout)

        def run_gate(exit_code=int(outcome == "fails")):
            return run_command(*command, exit_codes=(exit_code,))

        cold, cold_findings = measure_min_time(run_gate, 2, clear_cache)
        warm, warm_findings = measure_min_time(run_gate)
        assert cold_findings == warm_findings
        print_multiple(f"`fleet check` on Marin's {commit}, which {outcome}, cold", cold, time_pandas_import(), 5)
        print_multiple("The same, warm", warm, time_pandas_import(), 2)


def compare_impact(clone):
    path = "lib/marin/src/marin/cluster/config.py"
    command = *FLEET_COMMAND, "impact", path, "--repo", clone, "--as-of", MIGRATION_DAY, "--format=json"
    seconds, output = measure_min_time(lambda: run_command(*command, exit_codes=(1,)), 2, clear_cache)
    importers = _grep_files(clone, r"^from marin\.cluster\.config import ")
    assert importers and all(json.dumps(importer) in output for importer in importers)
    print_multiple("`fleet impact` on Marin, cold", seconds, time_pandas_import(), 5)


def compare_init(clone, temp_directory):
    command = *FLEET_COMMAND, "init", "--repo", clone, "--target", "ray", "--as-of", MIGRATION_DAY
    with TemporaryDirectory() as directory:
        seconds, _ = measure_min_time(lambda: run_command(*command, cwd=directory), 1, clear_cache)
        config = Path(directory, "fleet.toml")
        assert tomllib.loads(config.read_text())["stages"]
        remaining_paths = set(fleet.load(config, as_of=MIGRATION_DAY).uses["path"])
    assert _grep_files(clone, "^import ray$") <= remaining_paths
    print_speedup("`fleet init` on Marin, with discovery", seconds, time_baseline_pipeline(temp_directory), 1)


def measure_explorer(clone):
    """The first explorer fills the disk cache, and the second is timed."""
    day, file_frames = date(2026, 4, 3), []
    for _ in range(2):
        explorer = fleet.load(CONFIG, repo=clone, as_of=MIGRATION_DAY).explore()
        seconds, _ = measure_min_time(lambda picker=explorer.date: setattr(picker, "value", day), 1)
        assert explorer.m.now.date() == day
        file_frames.append(explorer.m.files)
    assert file_frames[0].equals(file_frames[1])
    print_limit_check("A change of date in `m.explore()` on Marin, warm", seconds * 1000, 1000, "ms")


def _grep_files(clone, pattern):
    """Return the Python files that match `pattern` on `MIGRATION_DAY`."""
    until = f"--before={MIGRATION_DAY}T23:59:59Z"
    commit = run_command("git", "rev-list", "-1", "--first-parent", until, "HEAD", cwd=clone).strip()
    lines = run_command("git", "grep", "-lE", pattern, commit, "--", "*.py", cwd=clone).splitlines()
    return {line.partition(":")[2] for line in lines}
