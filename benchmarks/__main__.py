import argparse
import compileall
import os
import sys
import warnings
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import fleet
from benchmarks import generated, marin
from benchmarks.demo import compare_demo
from benchmarks.events import compare_events, measure_frequent_snapshots
from benchmarks.frames import time_frames
from benchmarks.gate import compare_gate
from benchmarks.growth import measure_growth
from benchmarks.page import compare_first_screen
from benchmarks.projects import measure_projects
from benchmarks.repository import compare_call_history, compare_history, compare_multiple_repositories, compare_reports
from benchmarks.subject import Subject
from benchmarks.usage import compare_usage
from benchmarks.warehouse import measure_import

BENCHMARKS = {
    "reports": lambda: compare_reports(build_subject(1), temp_directory),
    "history": lambda: compare_history(build_subject(1)),
    "calls": lambda: compare_call_history(build_subject(1)),
    "several": lambda: compare_multiple_repositories(build_subject(3)),
    "gate": lambda: compare_gate(build_subject(1), temp_directory),
    "growth": lambda: measure_growth(temp_directory),
    "demo": lambda: compare_demo(temp_directory),
    "usage": lambda: compare_usage(temp_directory),
    "events": lambda: compare_events(temp_directory),
    "snapshots": lambda: measure_frequent_snapshots(temp_directory),
    "projects": lambda: measure_projects(temp_directory),
    "bigquery": lambda: measure_import(temp_directory),
    "page": lambda: compare_first_screen(temp_directory),
    "frames": lambda: time_frames(build_subject(1), temp_directory),
}
MARIN_BENCHMARKS = {
    "marin-august": lambda: marin.compare_weekly_reports(arguments.marin, temp_directory, "2026-08-15", "2026-08-22"),
    "marin-april": lambda: marin.compare_weekly_reports(arguments.marin, temp_directory, "2026-04-10", "2026-04-17"),
    "marin-check": lambda: marin.compare_marin_gate(arguments.marin, temp_directory),
    "marin-impact": lambda: marin.compare_impact(arguments.marin),
    "marin-init": lambda: marin.compare_init(arguments.marin, temp_directory),
    "marin-explore": lambda: marin.measure_explorer(arguments.marin),
}


def build_subject(repository_count):
    """Build a subject from the first `repository_count` --repo clones, generating any that are missing."""
    clones = arguments.repo[:repository_count]
    return Subject.from_paths(
        [*clones, *map(generate_repository, range(len(clones), repository_count))], arguments.target
    )


@cache
def generate_repository(index):
    generated.write_repository(temp_directory / f"generated-{index}")
    return temp_directory / f"generated-{index}"


parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Times each target beside its baseline.")
parser.add_argument(
    "--repo",
    type=lambda path: Path(path).resolve(),
    action="append",
    default=[],
    help="a clone, in place of a generated repository; `several` takes three, and the other parts the first",
)
parser.add_argument("--target", default="ray", help="a top-level module that the clones import")
parser.add_argument(
    "--marin", type=lambda path: Path(path).resolve(), help="a clone of Marin; by default only the marin-* parts run"
)
parser.add_argument("--only", nargs="+", choices=BENCHMARKS | MARIN_BENCHMARKS, help="the parts to run")
arguments = parser.parse_args()
arguments.only = arguments.only or (MARIN_BENCHMARKS if arguments.marin else BENCHMARKS)
if not arguments.marin and MARIN_BENCHMARKS.keys() & arguments.only:
    parser.error("The marin-* parts require --marin.")
if "several" in arguments.only and 0 < len(arguments.repo) < 3 and arguments.target != "ray":
    parser.error("`several` takes three clones. Give --repo three times, or choose other parts with --only.")

warnings.simplefilter("ignore", fleet.UnknownWarning)
compileall.compile_dir(Path(fleet.__file__).parent, quiet=1)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

with TemporaryDirectory(prefix="fleet-bench-") as name:
    temp_directory = Path(name)
    os.environ["FLEET_CACHE_DIR"] = str(temp_directory / "cache")
    os.chdir(temp_directory)
    print("| Work | fleet | Baseline | Ratio | Target | |\n|---|---|---|---|---|---|")
    for benchmark in arguments.only:
        (BENCHMARKS | MARIN_BENCHMARKS)[benchmark]()
