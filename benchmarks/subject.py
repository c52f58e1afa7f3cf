"""The benchmark input: repository clones, a target module, and a two-year date range."""

import json
from dataclasses import dataclass, replace
from datetime import date, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import fleet
from benchmarks.timing import FLEET_COMMAND, back_up_cache, clear_cache, measure_min_time, run_command

WEEKS = 104


@dataclass(frozen=True)
class Subject:
    paths: tuple[Path, ...]
    target: str
    since: date
    day: date

    @classmethod
    def from_paths(cls, paths, target):
        """Build a subject that ends on the earliest HEAD commit date among `paths`."""
        day = min(
            date.fromisoformat(run_command("git", "log", "-1", "--format=%cs", cwd=path).strip()) for path in paths
        )
        return cls(tuple(paths), target, day - timedelta(weeks=WEEKS), day)

    @property
    def options(self):
        repositories = [part for path in self.paths for part in ("--repo", path)]
        return [*repositories, "--target", self.target, "--since", self.since, "--as-of", self.day]

    def load_migration(self):
        return fleet.load(repo=self.paths, targets=self.target, since=self.since, as_of=self.day)

    def run_report(self):
        """Run `fleet report`, and return its parsed JSON summary."""
        with TemporaryDirectory() as output_directory:
            run_command(*FLEET_COMMAND, "report", *self.options, "--out", output_directory)
            return json.loads(Path(output_directory, f"weekly-{self.day}.json").read_text())

    def time_two_weeks(self, runs):
        """Return the cold seconds of last week's report, then the seconds and JSON of this week's on that cache."""
        cold, _ = measure_min_time(replace(self, day=self.day - timedelta(weeks=1)).run_report, 1, clear_cache)
        with TemporaryDirectory() as backup_directory:
            return cold, *measure_min_time(self.run_report, runs, back_up_cache(backup_directory))

    def grep_weekly(self, mode, pattern):
        """Return the `git grep` output lines for `pattern` at one commit per week, keyed by commit."""
        [path] = self.paths
        lines = {}
        for week in range(WEEKS):
            until = f"--before={self.day - timedelta(weeks=week)}T23:59:59Z"
            if commit := run_command("git", "rev-list", "-1", "--first-parent", until, "HEAD", cwd=path).strip():
                command = "git", "grep", mode, "-E", pattern, commit, "--", "*.py"
                lines[commit] = run_command(*command, cwd=path, exit_codes=(0, 1)).splitlines()
        return lines

    @property
    def import_pattern(self):
        return rf"^\s*(import|from) {self.target}\b"
