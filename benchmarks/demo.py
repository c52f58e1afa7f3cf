"""Benchmark the demo report against the papermill and nbconvert baseline."""

from benchmarks.stock import time_baseline_pipeline
from benchmarks.timing import FLEET_COMMAND, measure_min_time, print_speedup, run_command


def compare_demo(temp_directory):
    def run_report():
        return run_command(*FLEET_COMMAND, "report", "--demo", "--out", temp_directory / "demo")

    run_report()
    print_speedup(
        "`fleet report --demo`, warm", measure_min_time(run_report)[0], time_baseline_pipeline(temp_directory), 2.5
    )
