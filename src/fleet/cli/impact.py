"""The `fleet impact` command."""

import csv
import io
import json
import os
from dataclasses import asdict, astuple, fields, replace
from pathlib import Path

from fleet.api import load_settings
from fleet.cli.terminal import OutputFormat, print_stdout
from fleet.code.codebase import Codebase
from fleet.code.frames.impact import ImpactRow, list_impact
from fleet.config.options import Options
from fleet.git.process import run_git
from fleet.utils.formatting import format_count
from fleet.utils.reasons import Severity
from fleet.utils.rows import group_by
lazy from fleet.frames import escape_formula

_HEADINGS = {Severity.BLOCKER: "Would break", Severity.WARNING: "Might break", Severity.INFO: "Edit in the same change"}
_MAX_LISTED_FILES = 10


def run_impact(options: Options, paths: list[str], output_format: OutputFormat) -> bool:
    """Print the impact of deleting `paths`, and return whether it has a blocker."""
    if not (options.repo or options.config_file or options.demo):
        root = run_git(Path.cwd(), "rev-parse", "--show-toplevel")
        options = replace(options, repo=os.fsdecode(root).removesuffix("\n"))
    codebase = Codebase(load_settings(options, needs_target=False))
    rows = list_impact(codebase, paths)
    if output_format is OutputFormat.TABLE:
        _print_summary(codebase, rows)
    elif output_format is OutputFormat.JSON:
        # A JSON escape keeps the value, which the terminal's escaping of `##[` would change.
        print(json.dumps(list(map(asdict, rows)), indent=1).replace("##", r"#\u0023"))
    else:
        writer = csv.writer(buffer := io.StringIO(), lineterminator="\n")
        writer.writerow(field.name for field in fields(ImpactRow))
        writer.writerows([escape_formula(str(value or "")) for value in astuple(row)] for row in rows)
        print_stdout(buffer.getvalue().rstrip())
    return any(row.severity is Severity.BLOCKER for row in rows)


def _print_summary(codebase: Codebase, rows: list[ImpactRow]) -> None:
    """Print a Markdown list for each severity, with the first line of each referring file."""
    commits = ", ".join(f"{code.name} {code.repository.head.sha[:10]}" for code in codebase.repositories)
    counts = [format_count(sum(row.severity is level for row in rows), level) for level in list(Severity)[:2]]
    print_stdout(f"Impact of the deletion at {commits}: {', '.join(counts)}.")
    for severity, group in group_by(rows, lambda row: row.severity).items():
        files = list(group_by(group, lambda row: (row.repo, row.path)).values())
        print(f"\n{_HEADINGS[severity]} ({format_count(len(files), 'file')}):")
        for first, *others in files[:_MAX_LISTED_FILES]:
            repo = f"{first.repo}:" if codebase.has_several_repositories else ""
            location = f"{repo}{first.path}:{first.line}" if first.line else f"{repo}{first.path}"
            detail = f"{first.how} `{first.refers_to}`" if first.line else first.text
            suffix = f" (and {format_count(len(others), 'more reference')})" if others else ""
            print_stdout(f"- `{location}` {detail}{suffix}")
        if hidden := files[_MAX_LISTED_FILES:]:
            print(f"- and {format_count(len(hidden), 'more file')}: `--format csv` lists every line")
