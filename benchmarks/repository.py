"""Benchmark the report and the history frames on one repository, and the report on several."""

import json
from dataclasses import replace
from statistics import correlation

from benchmarks.stock import time_baseline_pipeline
from benchmarks.timing import FLEET_COMMAND, clear_cache, measure_min_time, print_speedup, run_command


def compare_reports(subject, temp_directory):
    _, incremental_seconds, summary = subject.time_two_weeks(runs=3)
    first, cold_summary = measure_min_time(subject.run_report, 2, clear_cache)
    assert summary == cold_summary
    print_speedup("Next week's report", incremental_seconds, time_baseline_pipeline(temp_directory), 2.5)

    grep_seconds, sampled = measure_min_time(lambda: subject.grep_weekly("-l", subject.import_pattern), 1)
    m = subject.load_migration()
    latest = {line.partition(":")[2] for line in next(iter(sampled.values()))}
    importing = {path for path in m.uses.query("kind == 'import'")["path"] if path.endswith(".py")}
    # The regex also matches inside docstrings, and misses `import os, ray`.
    assert len(latest ^ importing) <= max(3, len(latest) / 10), latest ^ importing
    assert importing <= {file["path"] for file in summary["files"]}
    print_speedup(f"The first report, cold ({len(m.history):,} commits)", first, grep_seconds, 6)


def compare_history(subject):
    [path] = subject.paths
    options = "--first-parent", "-m", "--raw", "--no-renames", f"-G{subject.import_pattern}", f"--since={subject.since}"
    baseline_seconds, log = measure_min_time(lambda: run_command("git", "log", *options, "--", "*.py", cwd=path))
    cold, history = measure_min_time(lambda: subject.load_migration().history, 5, clear_cache)
    # The regex misses non-import uses, and files without the `.py` extension.
    moved = history[1:].query("added != removed")["commit"]
    assert sum(commit in log for commit in moved) >= len(moved) / 2
    print_speedup("`m.history`, cold", cold, baseline_seconds, 2)


def compare_call_history(subject):
    grep_seconds, sampled = measure_min_time(lambda: subject.grep_weekly("-c", rf"\b{subject.target}\.\w"), 1)
    command = *FLEET_COMMAND, "show", "call_history", "--format=json", *subject.options
    seconds, text = measure_min_time(lambda: run_command(*command), setup=clear_cache)
    changed = {row["commit"]: row["calls"] for row in json.loads(text)}
    m = subject.load_migration()
    calls, exact = 0, {}
    for commit in m.history["commit"]:
        calls = exact[commit] = changed.get(commit, calls)
    assert calls == len(m.calls)
    # The regex also counts comments, strings and imports, and misses aliases, so only correlation is asserted.
    grepped = {commit: sum(int(line.rpartition(":")[2]) for line in lines) for commit, lines in sampled.items()}
    coefficient = correlation([exact[commit] for commit in grepped], list(grepped.values()))
    assert coefficient > 0.8, coefficient
    print_speedup(
        f"`fleet show call_history`, cold (correlation with the regex {coefficient:.2f})", seconds, grep_seconds, 10
    )


def compare_multiple_repositories(subject):
    individual_results = [replace(subject, paths=(path,)).time_two_weeks(runs=2) for path in subject.paths]
    cold_times, incremental_times, summaries = zip(*individual_results, strict=True)
    cold, incremental_seconds, summary = subject.time_two_weeks(runs=2)
    assert _list_file_counts(summary) == _list_file_counts(*summaries)
    print_speedup(f"One report on {len(individual_results)} repositories, cold", cold, sum(cold_times), 1.5)
    print_speedup("The same, a week later", incremental_seconds, sum(incremental_times), 2)


def _list_file_counts(*summaries):
    return sorted((file["path"], file["uses"], file["calls"]) for summary in summaries for file in summary["files"])
