"""Time each repository frame and command with a cold, week-old and warm cache, from Python and from the CLI.

The config is the one that `fleet init` drafts. There are no targets.
The benchmark identifies slow frames, and asserts that the cache state changes no result.
"""

import shutil
from dataclasses import replace
from datetime import timedelta
from functools import partial

import fleet
from benchmarks.timing import FLEET_COMMAND, back_up_cache, clear_cache, measure_min_time, run_command
from fleet.migration import Frame, Topic


def time_frames(subject, temp_directory):
    last_week, config = replace(subject, day=subject.day - timedelta(weeks=1)), temp_directory / "drafted/fleet.toml"
    config.parent.mkdir()
    run_command(*FLEET_COMMAND, "init", *last_week.options, cwd=config.parent)
    clear_cache()
    _run_report(config, temp_directory, last_week.day)
    # Register the frames, and exclude import time from the Python measurements.
    fleet.load(config)
    restore = back_up_cache(temp_directory / "last-week")

    def time_cache_states(function):
        cold, first = measure_min_time(partial(function, subject.day), 1, clear_cache)
        later, second = measure_min_time(partial(function, subject.day), 1, restore)
        warm, third = measure_min_time(partial(function, subject.day), 1)
        assert first == second == third
        return f"{cold:.2f} / {later:.2f} / {warm:.2f}"

    print("\n| Seconds: cold / a week later / warm | Python | Command line |\n|---|---|---|")
    for frame in Frame.REGISTRY.values():
        if frame.topic is not Topic.CLOUD:
            in_python, in_cli = (
                time_cache_states(partial(function, config, frame.name)) for function in (_load_frame_csv, _run_show)
            )
            print(f"| `{frame.name}` | {in_python} | {in_cli} |", flush=True)
    print(f"| `fleet init --stages` | | {time_cache_states(partial(_run_stage_draft, config))} |")
    print(f"| `fleet report` | | {time_cache_states(partial(_run_report, config, temp_directory))} |", flush=True)


def _load_frame_csv(config, name, day):
    return fleet.load(config, as_of=day).frame(name).to_csv()


def _run_show(config, name, day):
    return run_command(*FLEET_COMMAND, "show", name, "--config", config, "--as-of", day, "--format=csv")


def _run_stage_draft(config, day):
    """Run `fleet init --stages`, which exits with 2 if no file remains."""
    return run_command(*FLEET_COMMAND, "init", "--stages", "--config", config, "--as-of", day, exit_codes=(0, 2))


def _run_report(config, temp_directory, day):
    output_directory = temp_directory / "frames-report"
    shutil.rmtree(output_directory, ignore_errors=True)
    run_command(*FLEET_COMMAND, "report", "--config", config, "--as-of", day, "--out", output_directory)
    return (output_directory / f"weekly-{day}.md").read_text()
