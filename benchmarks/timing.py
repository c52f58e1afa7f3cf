"""Time functions and commands, and print the results as Markdown table rows."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

FLEET_COMMAND = [str(Path(sys.executable).with_name("fleet"))]


def measure_min_time(function, runs=3, setup=lambda: None):
    """Return the minimum seconds and the last result of `function`, stopping after `runs` runs or 20 seconds."""
    times = []
    while len(times) < runs and sum(times) < 20:
        setup()
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return min(times), result


def run_command(*command, cwd=None, exit_codes=(0,)):
    process = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, errors="replace")
    assert process.returncode in exit_codes, process.stderr
    return process.stdout


def measure_peak_megabytes(*command):
    """Return the peak RSS in MB of the largest process of `command`, run from a small parent to exclude our RSS."""
    probe = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], stdout=s.DEVNULL, check=True); "
    peak = int(run_command(sys.executable, "-c", probe + "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)", *command))
    return peak / (1 << 20 if sys.platform == "darwin" else 1 << 10)


def clear_cache():
    shutil.rmtree(os.environ["FLEET_CACHE_DIR"], ignore_errors=True)


def back_up_cache(backup_directory):
    """Copy the cache to `backup_directory`, and return a function that restores it."""
    cache = os.environ["FLEET_CACHE_DIR"]
    shutil.copytree(cache, backup_directory, dirs_exist_ok=True)

    def restore_cache():
        clear_cache()
        shutil.copytree(backup_directory, cache)

    return restore_cache


def print_speedup(label, seconds, baseline, target):
    verdict = "met" if baseline / seconds >= target else "MISSED"
    print(
        f"| {label} | {seconds:.3f} s | {baseline:.3f} s | {baseline / seconds:.2f}x | {target}x | {verdict} |",
        flush=True,
    )


def print_multiple(label, seconds, baseline, maximum):
    verdict = "met" if seconds / baseline <= maximum else "MISSED"
    ratios = f"{seconds / baseline:.1f} times as long | at most {maximum} times"
    print(f"| {label} | {seconds:.3f} s | {baseline:.3f} s | {ratios} | {verdict} |", flush=True)


def print_limit_check(label, value, maximum, unit):
    verdict = "met" if value < maximum else "MISSED"
    print(f"| {label} | {value:,.1f} {unit} | | | under {maximum:,} {unit} | {verdict} |", flush=True)
